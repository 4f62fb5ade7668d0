# POSIX locks on one byte. Each function takes a file, `r` or `w`, and an offset.

# Takes the lock if it can, sets $got, and goes on with the Perl of the fourth argument.
lock_byte() {
  perl -MFcntl -e '
    my ($path, $kind, $at, $then) = @ARGV;
    open my $file, "+<", $path or die $!;
    my $lock = pack "ssx4qqlx4", $kind eq "w" ? F_WRLCK : F_RDLCK, 0, $at, 1, 0;
    my $got = fcntl $file, F_SETLK, $lock;
    eval $then' "$@"
}

try_byte() {
  lock_byte "$@" 'print "$kind $at ", $got ? "free\n" : "held\n"'
}

# Holds it in the background until /run/held is removed.
hold_byte() {
  lock_byte "$@" '$got and open my $sign, ">", "/run/held"; select undef, undef, undef, 0.1 while -e "/run/held"' &>/dev/null &
  await test -e /run/held
}
