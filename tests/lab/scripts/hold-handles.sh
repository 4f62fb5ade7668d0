# Holds two files and a directory while the host moves them, then uses each by its handle alone.
cd a
exec 3<moved 4<linked 5>>moved 6>>linked
pause
same "$(cat <&3)" a/moved
same "$(cat <&4)" a/linked
same "$(cat inside)" a/inside
echo after | dd conv=fsync status=none >&5
echo after | dd conv=fsync status=none >&6
echo after >created
