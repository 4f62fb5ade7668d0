# Processes that keep locking `file` are killed at any moment, mostly in the middle of a call.
touch file
perl -MFcntl=:flock -e '
  for my $round (1 .. 100) {
    my @lockers = map {
      my $flags = $_;
      fork or do {
        open my $file, "+<", "file" or die $!;
        flock $file, $flags and flock $file, LOCK_UN while 1;
      }
    } LOCK_EX, LOCK_EX, LOCK_EX | LOCK_NB, LOCK_SH | LOCK_NB;
    select undef, undef, undef, 0.05 + rand 0.05;
    kill KILL => @lockers;
    waitpid $_, 0 for @lockers;
  }'
