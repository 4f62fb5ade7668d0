# Copies a file up and down, and has tshark find each WRITE and READ in the captures of both ends.
# shellcheck disable=SC2154 # The test sets transport, host and layer.
mkdir data
head -c 300000 /dev/urandom >file
flitfs serve data --rw --ready-file ready --capture server.pcap &
await test -e ready
flitfs cp --nfs-version 3 --transport "$transport" --capture up.pcap file "nfs://$host/file"
flitfs cp --nfs-version 3 --transport "$transport" --capture down.pcap "nfs://$host/file" back
cmp file back
kill $!; wait $!

for end in server up down; do
  tshark -r $end.pcap -2 -o ip.check_checksum:TRUE -o tcp.check_checksum:TRUE -o udp.check_checksum:TRUE -T fields -E occurrence=f \
    -e frame.protocols -e rpc.msgtyp -e nfs.procedure_v3 -e nfs.count3 -e _ws.expert.message >$end
  same "$(grep -iE 'malformed|bad' $end || true)" ''
done
# An RPC message, as its direction, procedure and byte count.
has() { grep -qP "$layer.*:nfs\t$2\t$3\t$4\t" "$1"; }
for end in server up; do has $end 0 7 300000; has $end 1 7 300000; done
for end in server down; do has $end 0 6 '\d+'; has $end 1 6 300000; done
