# What showmount and rpcinfo say about $server, without the ports, which differ.
mounts() { showmount --no-headers "$1" "$server" | grep /srv/shown || echo none; }
export server
export -f mounts
for protocol in udp tcp; do
  within vers=3,nolock,mountproto=$protocol /srv/shown/dir 'mounts -a; mounts -d'
done
within vers=3,nolock /srv/shown/link/ 'mounts -a'
rpcinfo -p "$server" | awk '$1 ~ /^(100000|100003|100005|100227)$/ {print $1, $2, $3}' | sort
rpcinfo -u "$server" 100005
rpcinfo -t "$server" 100003
rpcinfo -T udp "$server" 100005 3
