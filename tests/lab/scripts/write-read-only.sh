# Keeps writing to a file that was created with mode 0444, as git does.
umask 222
exec 3>file
echo before | dd conv=fsync status=none >&3
pause
echo after | dd conv=fsync status=none >&3
