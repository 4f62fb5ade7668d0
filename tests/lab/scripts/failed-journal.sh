# Sends 8 RENAMEs at once, which is enough for a common flush, to a server on an ext4 whose journal
# cannot be written. Prints how many of them the server says have succeeded.
modprobe loop
cd "$(mktemp -d)"
mkdir memory mnt
mount -t tmpfs -o size=20M tmpfs memory
truncate -s 16M memory/image
mkfs.ext4 -q -b 4096 memory/image
fallocate -l 16M memory/image
mount -o loop,noinit_itable,commit=600 memory/image mnt
touch mnt/{a..h}
flitfs serve mnt --rw --no-root-squash --transport tcp --port 12049 --state-dir state \
  --ready-file ready >log 2>&1 &
server=$!
await test -e ready
sync

# The journal's blocks after its header become holes in an image that cannot grow.
for block in $(printf 'bmap <8> %d\n' {1..64} | debugfs -f - memory/image 2>/dev/null | grep -x '[0-9]*'); do
  fallocate --punch-hole -o $((block * 4096)) -l 4096 memory/image
done
cat /dev/zero >memory/filler 2>/dev/null || true

# XDR is written in hexadecimal here.
words() { printf %08x "$@"; }
name() { words 1 "$(($(printf %d "'$1") << 24))"; }
call() { # PROGRAM PROCEDURE ARGUMENTS, as root
  local message
  message=$(words $RANDOM 0 2 "$1" 3 "$2" 1 20 0 0 0 0 0 0 0)$3
  printf %s "$(words $((${#message} / 2 | 1 << 31)))$message"
}
send() { basenc --base16 --decode <<<"${1^^}" >&3; }
receive() { dd bs="$1" count=1 iflag=fullblock status=none <&3 | basenc --base16 --wrap=0; }
results() { receive $((0x$(receive 4) & 0x7fffffff)) | cut -c49-; }

exec 3<>/dev/tcp/127.0.0.1/12049
send "$(call 100005 1 "$(name /)")"
mounted=$(results)
top=${mounted:8:8+(0x${mounted:8:8}+3)/4*8}
send "$(for old in {a..h}; do call 100003 14 "$top$(name "$old")$top$(name "${old^}")"; done)"
succeeded=0
for _ in {a..h}; do [[ $(results) != 00000000* ]] || ((++succeeded)); done
echo "$succeeded succeeded"

exec 3>&-
kill $server
wait $server || true
umount mnt memory
