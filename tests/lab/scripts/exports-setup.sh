# Makes the same files, names and exports for nfsd and for flitfs. All of it lies in two mounts.
mount -t tmpfs -o mode=755 site /srv
mkdir -p /srv/.etc/{upper,work}
mount -t overlay -o lowerdir=/etc,upperdir=/srv/.etc/upper,workdir=/srv/.etc/work etc /etc
# Under crossmnt, mountd crashes without it.
ln -sf /proc/mounts /etc/mtab
printf '%s: files\n' passwd group hosts netgroup >/etc/nsswitch.conf
printf '127.0.0.1 localhost lab-guest\n10.77.0.2 node1.lab.example node1\n' >/etc/hosts
echo 'team (node1.lab.example,,) (node2.lab.example,,)' >/etc/netgroup
printf '%s\n' root:x:0:0::/root:/bin/sh user:x:1000:1000::/home/user:/bin/sh >/etc/passwd
for gid in {4200..4230}; do echo "g$gid:x:$gid:user"; done >/etc/group

cd /srv
mounts=(cross/{implied,own} rw/{hidden,mounted})
mkdir -p ro root all 'a b' other deep/er/extra rw/plain "${mounts[@]}"
for mount in "${mounts[@]}"; do mount -t tmpfs inner "$mount"; done
for dir in ro root all 'a b' other deep/er/extra rw rw/plain cross "${mounts[@]}"; do
  echo "$dir" >"$dir/name"
done
chmod 777 ro root all 'a b' other deep/er/extra rw rw/plain cross

cd rw
for file in acl-grants acl-denies last-group; do echo secret >$file; done
chown :4230 last-group
chmod 640 last-group
# The owner, user 1000, the group, the mask and others.
acl() { setfattr -n system.posix_acl_access "$1" \
  -v "0x0200000001000600ffffffff02000${2}00e803000004000${3}00ffffffff10000600ffffffff20000${3}00ffffffff"; }
acl acl-grants 6 0
acl acl-denies 0 4

cat >/etc/exports <<'EXPORTS'
# The most specific client counts, wherever it stands.
/srv/rw    *(ro) 10.77.0.0/24(ro) node1(rw,sync,no_subtree_check)
/srv/ro    *.lab.example(rw) 10.77.0.0/255.255.255.0
/srv/root  -rw @team(ro) \
           node?.lab.example(no_root_squash,fsid=7)
/srv/all   *(ro) @team(rw,insecure,all_squash,anonuid=1234,anongid=5678)

"/srv/a b" 10.77.0.2(rw,async,sec=sys,anonuid=77,anongid=88)  # a comment
/srv/other 10.99.0.0/16(rw) *.elsewhere.example(rw)
/srv/cross *(rw,crossmnt)
/srv/cross/own  *(ro)
/srv/rw/mounted *(rw,no_root_squash)
/srv/rw/plain   *(ro)
EXPORTS
rm -rf /etc/exports.d
mkdir /etc/exports.d
echo '/srv/deep/er/ex\164ra *(rw)' >/etc/exports.d/more.exports
echo '/srv/other *(rw)' >/etc/exports.d/old.disabled
cd /
