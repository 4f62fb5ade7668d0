# Copies a file up and down over Omni-Path, and has tshark name each packet in the captures.
mkdir data
head -c 1100000 /dev/urandom >file
flitfs serve data --rw --transport opa --ready-file ready --capture server.pcap &
await test -e ready
flitfs cp --transport opa --capture up.pcap file nfs://127.0.0.1/file
flitfs cp --transport opa --capture down.pcap nfs://127.0.0.1/file back
flitfs cp --transport opa --capture 16b.pcap --lid 0xc000 'nfs://[::1]/file' back16
cmp file back; cmp file back16
kill $!; wait $!

for end in server up down 16b; do
  tshark -r $end.pcap -T fields -e frame.protocols -e opa.bth.opcode -e opa.atomiceth.va \
    -e udp.dstport -e _ws.expert.message >$end
  same "$(grep -iE 'malformed|bad' $end || true)" ''
done
has() { for opcode in "${@:2}"; do grep -qP "^erf:opa\S*\t$opcode\t" "$1"; done; }
for end in server up down; do
  grep -q ':tcp:rpc:mount' $end
  # OPFN's compare-and-swap, and its answer.
  has $end '0x13\t18446744073709551615' 0x12
done
# TID RDMA READ's request and response; WRITE's request, response, data, last data and ACK.
for end in server up; do has $end 0xe4 0xe5; done
for end in server down; do has $end 0xe0 0xe1 0xe2 0xe3 0xe7; done
# 16B stays in its datagram.
same "$(grep -c :opa 16b || true)" 0
grep -qP '^erf:ipv6:udp\S*\t\t\t4793\t' 16b
