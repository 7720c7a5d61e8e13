apiVersion: v2
name: dejavox
description: Catches adversarial probing of speaker recognition, on Kafka
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
