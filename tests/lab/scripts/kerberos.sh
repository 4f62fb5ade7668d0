# Makes the guest a Kerberos client and server, with the files in /share/realm, and undoes that.

join_realm() {
  modprobe rpcsec_gss_krb5
  cp /share/realm/krb5.conf /etc/krb5.conf
  install -m 600 /share/realm/guest.keytab /etc/krb5.keytab
  # Only the server's database says that the ordinary user is in the group staff.
  cp /etc/passwd /share/realm/
  sed '/^staff:/s/$/user/' /etc/group >/share/realm/group
  for file in hosts idmapd.conf group; do mount --bind /share/realm/$file /etc/$file; done
  exportfs -f # mountd offers Kerberos on the pseudo root once there is a keytab.
  # Each of these returns once its daemon is ready. `-n` accepts any name in the keytab.
  rpc.idmapd
  rpc.svcgssd -n
  rpc.gssd
}

leave_realm() {
  local daemons
  read -ra daemons < <(pidof rpc.gssd rpc.svcgssd rpc.idmapd)
  kill -KILL "${daemons[@]}"
  await has_no_daemons
  umount /etc/{hosts,idmapd.conf,group}
  rm -f /etc/krb5.{conf,keytab} /tmp/krb5cc* /var/tmp/krb5_*
  nfsidmap -c &>/dev/null || true # This fails if no name was ever looked up.
  exportfs -f
}

has_no_daemons() { ! pidof -q rpc.gssd rpc.svcgssd rpc.idmapd; }
