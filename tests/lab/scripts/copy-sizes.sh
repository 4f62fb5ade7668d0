# Copies each file in original/ through the page cache, and past it with one read and one write.
# `cp` would have an NFSv4.2 server make the copy, and a `dd` for each file is slow to start.
mkdir buffered direct
perl -MFcntl=:DEFAULT,O_DIRECT -e '
  for $path (<original/*>) {
    $size = -s $path || 0;
    for ([buffered => 0], [direct => O_DIRECT]) {
      ($directory, $flag) = @$_;
      sysopen FROM, $path, O_RDONLY | $flag
        and sysopen TO, $path =~ s/original/$directory/r, O_WRONLY | O_CREAT | O_EXCL | $flag
        and sysread(FROM, $data, $size) == $size
        and syswrite(TO, $data) == $size
        and close TO or die "$path to $directory: $!";
    }
  }'
