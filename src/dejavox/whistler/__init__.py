"""FraudWhistler: an adversarial example's score is unstable under small distortions."""
