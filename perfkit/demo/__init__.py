"""`perfkit demo`: a small real training run that perfkit diagnoses, and then its cure."""
