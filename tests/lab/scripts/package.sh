# Installs the package in a throw-away root, and runs its unit's command with its unit's
# capabilities.
promtool=${LAB_DIR:?}/tools/bin/promtool
root=$PWD/root
unit=$root/lib/systemd/system/flitfs.service
setting() { sed -n "s/^$1=//p" "$unit"; }
dpkg() { command dpkg --root "$root" --log dpkg.log --force-depends,script-chrootless "$@"; }
chmod 755 .
mkdir -p root/var/lib/dpkg
dpkg --install "$("$PROJECT/packaging/build-deb" "$FLITFS" .)"
same "$(dpkg --verify flitfs)" ""
systemctl --root "$root" preset-all
same "$(systemctl --root "$root" is-enabled flitfs)" disabled

same "$(readlink root/sbin/mount.flitfs)" /usr/bin/flitfs
zgrep -qF -- '\-\-metrics' root/usr/share/man/man1/flitfs-serve.1.gz
same "$(
  . root/usr/share/bash-completion/completions/flitfs
  COMP_WORDS=(flitfs serve --metr) COMP_CWORD=2
  _flitfs flitfs --metr serve
  echo "${COMPREPLY[@]}"
)" --metrics

mount -t overlay -o "lowerdir=$root/usr/bin:/usr/bin" package /usr/bin
mount -t tmpfs state /var/lib
mount -t tmpfs run /run
same "$(systemd-analyze verify --man=no "$unit" 2>&1)" ""
same "$(setting Before)" rpc-statd-notify.service
systemd-analyze security --offline=yes --threshold=50 "$unit"

# The generator names the mount units as systemd does, also for an entry that cannot be served.
mount -t overlay -o "lowerdir=$root/etc/default:/etc/default" package /etc/default
echo "FLITFS_EXPORTS=\"$PWD/ordered\"" >default && mount --bind default /etc/default/flitfs
printf '%s\n' '"/.my disk/a-b" *(bogus)' >ordered
root/lib/systemd/system-generators/flitfs-generator "$PWD/generated" early late
same "$(sed -n 's/^After=//p' generated/flitfs.service.d/mounts.conf | sort)" \
  "$(systemd-escape --path --suffix=mount '/.my disk' '/.my disk/a-b' | tr ' ' '\n' | sort)"
umount /etc/default/flitfs /etc/default

ip link set lo up
mkdir -m 777 data
echo "$PWD/data localhost(rw,insecure)" >exports
. root/etc/default/flitfs
export FLITFS_EXPORTS=$PWD/exports FLITFS_OPTIONS="$FLITFS_OPTIONS --metrics 127.0.0.1:9049"
capabilities=$(setting CapabilityBoundingSet | xargs printf ',%s' | sed s/CAP_/+/g)
setpriv --no-new-privs --bounding-set="-all${capabilities,,}" sh -c "exec $(setting ExecStart)" &
await curl -fs --noproxy '*' 127.0.0.1:9049/health

# With every tenth GSO batch of the server's packets lost, it must send some again.
nft 'add table ip loss
  add chain ip loss in { type filter hook input priority 0; }
  add rule ip loss in udp sport 4791 udp length > 1000 numgen inc mod 10 0 drop'
head -c 1M /dev/urandom >file
/usr/bin/flitfs cp --transport roce --nfs-version 3 file "nfs://127.0.0.1$PWD/data/"
/usr/bin/flitfs cp --transport roce "nfs://127.0.0.1$PWD/data/file" copy
cmp file copy
same "$(stat -c %u data/file)" 65534
has_metric() { curl -fsS --noproxy '*' -o metrics 127.0.0.1:9049/metrics && grep -q "$1" metrics; }
await has_metric '^flitfs_rdma_retransmits_total{transport="roce"} [1-9]'

# A reload with a bad entry fails, and the good one takes effect. systemd stops at a failed command.
mkdir more
printf '%s\n' "$PWD/data localhost(bogus)" "$PWD/more localhost" >exports
same "$(MAINPID=$! sh -ec "$(setting ExecReload)" >/dev/null || echo failed)" failed
await has_metric '^flitfs_exports_served 2'
has_metric '^flitfs_exports_errors 1'
"$promtool" check metrics <metrics
kill $!
wait $!

systemctl --root "$root" enable flitfs
dpkg --purge flitfs
same "$(find root -name '*flitfs*')" ""
