"""The soak: pods come and go on a lab cluster while its programs are killed, and checks look on."""
