# Files with POSIX ACLs in /export/tree, and a default ACL on /export/shared.
cd /export
mkdir -p tree/dir shared
for file in crowded denies grants plain; do echo data >tree/$file; done
chgrp 5001 tree/plain
chmod 640 tree/plain

# One entry as Linux stores it, from its tag, its rights and perhaps an ID.
entry() { printf '%02x00%02x00%02x%02x0000' "$1" "$2" $((${3:-0} % 256)) $((${3:-0} / 256)); }
# Takes the kind of ACL, the file, and the entries that follow the owner's.
acl() { setfattr -n "system.posix_acl_$1" -v "0x02000000$(entry 1 "$3")$4" "$2"; }

acl access tree/grants 6 "$(entry 2 6 4001; entry 4 0; entry 16 6; entry 32 0)"
acl access tree/denies 6 "$(entry 2 0 4001; entry 4 4; entry 16 4; entry 32 4)"
acl access tree/dir 7 "$(entry 2 7 4001; entry 4 0; entry 16 7; entry 32 0)"
acl access tree/crowded 6 \
  "$(for uid in {4001..4400}; do entry 2 4 "$uid"; done; entry 4 4; entry 8 0 5001; entry 16 4; entry 32 4)"
acl default shared 7 "$(entry 2 7 4001; entry 4 7; entry 16 7; entry 32 5)"
