# Writes random bytes through the pause, in pieces of any size, and leaves their checksum.
mkdir directory
cd directory
perl -MDigest::MD5 -MIO::Handle -e '
  $SIG{TERM} = sub { $stop = 1 };
  open RANDOM, "/dev/urandom" and open STREAM, ">stream" or die $!;
  $sum = Digest::MD5->new;
  until ($stop) {
    sysread RANDOM, $data, 1 + rand 700_000;
    $sum->add($data);
    syswrite(STREAM, $data) == length $data or die "write: $!";
    ++$pieces % 4 or STREAM->sync or die "fsync: $!";
  }
  close STREAM or die "close: $!";
  print $sum->hexdigest, "  -\n"' >/share/sum &
pause_calling
kill $!
wait $!
# The working directory is a handle from before the first restart.
same "$(ls)" stream
