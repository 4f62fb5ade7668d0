# Makes and finds holes, reserves space and copies, each of which must be left to the server.
seek() { perl -e 'print 0 + sysseek STDIN, $ARGV[0], {data => 3, hole => 4}->{$ARGV[1]}' "$2" "$3" <"$1"; }
head -c 3M /dev/urandom >sparse
fallocate --punch-hole --offset 1M --length 1M sparse
same "$(seek sparse 5 hole) $(seek sparse 1048576 data) $(seek sparse 2097152 hole)" '1048576 2097152 3145728'
fallocate --length 1M reserved
cp --sparse=never sparse whole
cp sparse copy
for operation in DEALLOCATE ALLOCATE SEEK COPY; do
  await grep -qP "^\s+$operation: [1-9]" /proc/self/mountstats
done
