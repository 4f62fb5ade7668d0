# Runs Linux's TLS handshake daemon in the guest, from the files in /share/tls. Meanwhile
# exportfs and mountd are those of Debian 13, which know `xprtsec=`.
TRIXIE=/share/tls/trixie

# start_tlshd NAME: shows that certificate and trusts ca.pem, as client and as server.
start_tlshd() {
  modprobe -a tls gcm ctr ghash_generic aes_generic
  # A certificate is not valid before the host's present, and the guest's clock may be behind.
  await is_past "$(stat -c %Y /share/tls/other-guest.pem)"
  mkdir /run/tlshd
  cp /share/tls/ca.pem /run/tlshd/authority
  cp /share/tls/"$1".pem /run/tlshd/certificate
  install -m 600 /share/tls/"$1".key /run/tlshd/key
  printf '[authenticate.%s]
x509.truststore=/run/tlshd/authority
x509.certificate=/run/tlshd/certificate
x509.private_key=/run/tlshd/key
' client server >/run/tlshd/config
  # tlshd refuses a peer whose address has no name.
  mount --bind /share/tls/hosts /etc/hosts
  for program in tlshd exportfs rpc.mountd; do
    printf '#!/bin/sh\nexec %s/ld-linux-x86-64.so.2 --library-path %s %s/%s "$@"\n' \
      $TRIXIE $TRIXIE $TRIXIE $program >/run/tlshd/$program
    chmod +x /run/tlshd/$program
  done
  mount --bind /run/tlshd/exportfs /usr/sbin/exportfs
  replace_mountd /run/tlshd/rpc.mountd
  /run/tlshd/tlshd --stderr --config /run/tlshd/config &>>/share/tls/log &
  echo $! >/run/tlshd/pid
  await is_listening $!
}

stop_tlshd() {
  end_process "$(</run/tlshd/pid)"
  umount /etc/hosts /usr/sbin/exportfs
  exportfs -r
  replace_mountd rpc.mountd
  rm -r /run/tlshd
}

replace_mountd() {
  [[ $(ss -Hltnp 'sport = 20048') =~ pid=([0-9]+) ]]
  end_process "${BASH_REMATCH[1]}"
  "$1" --port 20048
}

end_process() {
  kill "$1"
  await test ! -e "/proc/$1/exe"
}

is_past() { ((EPOCHSECONDS > $1)); }

# Whether a process has joined a multicast group of generic netlink, where handshakes are announced.
is_listening() {
  local protocol port groups
  while read -r _ protocol port groups _; do
    ((protocol == 16 && (port & 0x3fffff) == $1 && 0x$groups != 0)) && return
  done < <(tail -n +2 /proc/net/netlink)
  return 1
}
