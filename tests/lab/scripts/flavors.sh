# Mounts the exports of kerberos.rs with each kind of flavor, and creates files as each principal.
as() { setpriv --reuid="$1" --regid="$1" --clear-groups "${@:2}"; }
flavor() { grep ' /mnt ' /proc/mounts | grep -o 'sec=[a-z0-9]*'; }
write() {
  case $(as 1000 touch file 2>&1) in
    '') echo written ;;
    *Read-only*) echo read-only ;;
    *) echo refused ;;
  esac
}
export -f as flavor write

for v in 3,nolock 4.0 4.2; do
  # Without sec=, Linux asks the server.
  for export in krb5i plain mixed; do within vers=$v /srv/$export flavor; done
  # A flavor that the export does not list fails, even if it is a stronger one.
  for sec in sys krb5 krb5p; do within vers=$v,sec=$sec /srv/krb5i write; done
  within vers=$v,sec=krb5p /srv/plain write
done

for v in 3,nolock 4.2; do
  for sec in krb5p sys; do within vers=$v,sec=$sec /srv/mixed write; done
done
# An option holds for the flavors before it, and for those of every later sec=.
for sec in krb5p krb5i; do within vers=4.2,sec=$sec /srv/carried "as 2 touch by-root-$sec"; done
within vers=4.2,sec=sys /srv/carried 'as 1000 touch by-user-sys'
within vers=4.2,sec=krb5i /srv/krb5i 'as 2 touch by-root'

# `secure` does not apply to Kerberos, but NFSv3's MOUNT comes without it.
within vers=4.2,sec=krb5i,noresvport /srv/krb5i write
within vers=4.2,sec=krb5i,proto=rdma /srv/krb5i write
within vers=4.2,sec=sys,noresvport /srv/mixed write
within vers=3,nolock,sec=krb5i,noresvport /srv/krb5i write

# Linux locks with AUTH_SYS on NFSv3, whatever the mount's flavor.
within vers=3,sec=krb5i /srv/krb5i 'as 1000 flock file echo locked'
within vers=3,nolock,sec=krb5i /srv/krb5i 'as 1000 setfacl -m u:1:r file; getfacl -cn file'

# A listing shows the exports of other flavors, and entering one changes the flavor.
within vers=4.2,sec=sys /srv 'echo *; ls krb5i &>/dev/null || echo refused'
within vers=4.2 /srv 'ls krb5i; ls plain; echo listed'

# User 3 has no ticket. Owners and groups travel as names.
within vers=4.2,sec=krb5 /srv/any 'for uid in 0 1 2 3 4 1000; do
    as $uid touch by-$uid 2>/dev/null || echo $uid refused
  done
  as 1000 touch staff/file; as 1000 chgrp staff staff/file; as 1000 stat -c %U:%G staff/file'
