# Drops 2% of the packets on the guest's link and on loopback, apart from the lab's command port.
# A hook on the way out sees whole GSO batches, and its drops tell the sender. So what goes to
# the guest takes a detour through a device that splits the batches, and is dropped on arrival there.
ip link add detour mtu 9000 type veth peer name rejoin mtu 9000
for device in detour rejoin; do ip link set $device addrgenmode none; ip link set $device up; done
for device in detour lo; do ethtool -K $device tso off tx-udp-segmentation off >/dev/null; done
nft -f - <<'RULES'
table netdev loss {
  counter lost {}
  chain lose {
    tcp sport 7000 return
    tcp dport 7000 return
    numgen random mod 50 0 counter name lost drop
  }
  chain from_guest { type filter hook ingress device tap0 priority 0; jump lose; }
  chain loopback { type filter hook ingress device lo priority 0; jump lose; }
  chain to_guest { type filter hook egress device tap0 priority 0; meta mark 0 fwd to detour; }
  chain rejoin { type filter hook ingress device rejoin priority 0; jump lose; meta mark set 1 fwd to tap0; }
}
RULES
