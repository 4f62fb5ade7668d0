# Locks on NFSv3 mounts of $server, against those of a second mount, which Linux keeps apart.
conflicts() {
  hold_byte /other/f w 5
  try_byte f w 5
  try_byte f w 6
  flock --timeout 1 f true || echo gave up
  # Linux would ask again after 30 s, so only GRANTED can end this wait in time.
  flock --timeout 20 f echo granted &
  sleep 1
  rm /run/held
  wait
}
export -f await conflicts hold_byte lock_byte try_byte
for other in 3 4.2; do
  mount --mkdir -t nfs -o vers=$other,nosharecache "$server:/srv/rw" /other
  within vers=3 /srv/rw conflicts
  umount /other
done
within vers=3 /srv/rw 'flock --shared readable echo shared; flock readable echo exclusive'
# flitfs gives the status that NLM has for a read-only file system, and nfsd a general failure.
within vers=3 /srv/ro 'flock --shared f echo shared; flock f true 2>/dev/null || echo refused'
