"""The actions of the table. Each changes the machine's data and leaves steps for the driver."""
