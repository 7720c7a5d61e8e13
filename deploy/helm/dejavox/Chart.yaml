apiVersion: v2
name: dejavox
description: Catches adversarial probing of speaker recognition, on Kafka
# The one place that states Dejavox's version. The package, and so every alert, takes it from here.
version: &version 0.3.0
appVersion: *version
kubeVersion: ">=1.27.0-0"
