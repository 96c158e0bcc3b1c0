"""Our objectives and estimators behind verl's signatures, with exact metrics."""
