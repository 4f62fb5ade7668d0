# Makes NAME.pem and NAME.key for an authority (ca) and for those that it vouches for (host, guest).
# The same with `other-` before each name makes a second set, which the first does not trust.
new() {
  openssl req -x509 -days 3 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -config /dev/null \
    -subj "/CN=$1" -out "$1.pem" -keyout "$1.key" "${@:2}" 2>/dev/null
}

for set in '' other-; do
  new ${set}ca -addext basicConstraints=critical,CA:TRUE -addext keyUsage=keyCertSign
  for end in host:1 guest:2; do
    new "$set${end%:*}" -CA ${set}ca.pem -CAkey ${set}ca.key \
      -addext "subjectAltName=DNS:lab-${end%:*},IP:10.77.0.${end#*:}" \
      -addext keyUsage=digitalSignature -addext extendedKeyUsage=serverAuth,clientAuth
  done
done
