"""Whether one clip is a copy of another, judged from their features alone."""
