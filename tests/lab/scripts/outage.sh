# restart_nfsd SECONDS: gives the guest's nfsd that lease.
restart_nfsd() {
  rpc.nfsd 0
  rpc.nfsd --lease-time "$1" --grace-time 10 --rdma=20049 4
  echo Y >/proc/fs/nfsd/v4_end_grace || true
}

# Keeps the guest from reaching any NFS server over TCP, its own included, for longer than a lease
# of 10 s.
outage() {
  ip rule add pref 20 table local
  ip rule del pref 0
  ip rule add pref 10 ipproto tcp dport 2049 blackhole
  sleep 14
  ip rule del pref 10
  ip rule add pref 0 table local
  ip rule del pref 20
}
export -f outage
