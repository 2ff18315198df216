# PostgreSQL's columns hold 255 characters, so longer ids must be refused at the door.
limit.maxIDLength:
  - value: 255

# With one server and two workers, more partitions only make tasks and pollers miss each other.
matching.numTaskqueueReadPartitions:
  - value: 1
matching.numTaskqueueWritePartitions:
  - value: 1

# A shard would hand out work only 20 times a second, so each step of a busy one would wait 50 ms.
history.transferProcessorMaxPollRPS:
  - value: 50
