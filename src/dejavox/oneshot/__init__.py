"""The one-shot check, for adversarial audio that is made offline and sent once.

The method is FraudWhistler's: an adversarial example's score is unstable under small distortions.
"""
