# A bond that takes the hardware address of its active port, with a server on a device above it.
ip link add bond7 type bond mode active-backup fail_over_mac active
for port in port0 port1; do
  ip link add "$port" type dummy
  ip link set "$port" master bond7
done
ip address add 10.79.0.1/24 dev bond7
ip link set bond7 up
rdma link add rxe7 type rxe netdev bond7

cd ~user/work
mkdir export
flitfs serve export --state-dir state --ready-file ready --listen 10.79.0.1 --allow 10.79.0.1 \
  --transport verbs,tcp --port 12049 --rdma-port 12050 &>log &
server=$!
await test -e ready

ip link set bond7 type bond active_slave port1
await grep -q 'listening for verbs on .* again$' log || { cat log; false; }
grep -q 'WARN not listening for verbs.*hardware address has changed' log
flitfs ls --transport verbs --rdma-port 12050 nfs://10.79.0.1:12049/

kill "$server"
wait "$server"
rdma link delete rxe7
for link in port0 port1 bond7; do ip link delete "$link"; done
