# Fills the current directory: this project's repository, some of Debian, and awkward cases.
git clone -q --depth 1 "file://$PROJECT" project
cp -a /usr/share/common-licenses .
mkdir empty read-only
echo text | tee 'a space' ./-dash $'line\nbreak' naïve read-only/file >"$(printf '%0255d' 0)"
ln -s /nowhere dangling
touch -d '2001-02-03 04:05:06.789012345' naïve
chmod 400 read-only/file
chmod 555 read-only
