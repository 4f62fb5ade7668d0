# Holds a lock and keeps writing numbered blocks through the pause. Linux fails the writes if it
# loses the lock.
exec 3<>file
flock 3
perl -MIO::Handle -e '
  $SIG{TERM} = sub { $stop = 1 };
  for ($block = 0; !$stop; $block++) {
    syswrite STDOUT, sprintf("%07d\n", $block) x 4096 or die $!;
    $block % 8 or STDOUT->sync or die $!;
    select undef, undef, undef, 0.01;
  }
  STDOUT->sync or die $!;
  print STDERR $block' >&3 2>/share/blocks &
pause_calling
kill $!
wait $! || { cat /share/blocks; false; }
# The grace period must end with the last reclaim, well before the lease of 90 s.
timeout 60 touch new
