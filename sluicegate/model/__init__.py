"""What users see: records, status reports, configuration, units and errors."""
