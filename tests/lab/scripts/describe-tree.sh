# Prints all that a faithful copy or view of the current directory keeps.
find . -type l -printf '%p -> %l\n' -o -printf '%p %y %m %T@\n' | sort
find . -type f -exec md5sum {} + | sort
