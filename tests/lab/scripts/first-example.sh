# The README's first example.
mkdir data
head -c 3000001 /dev/urandom >data/file
flitfs serve data &
listening() { [[ $(ss -Hltn 'sport = 2049') && $(ss -Hlun 'sport = 4791') ]]; }
await listening

same "$(flitfs ls --transport roce nfs://localhost/)" file
flitfs cp --transport roce nfs://localhost/file .
cmp data/file file
