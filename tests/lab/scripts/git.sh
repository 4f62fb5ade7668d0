# Git writes to files that it created read-only, and relies on exclusive create, link and rename.
git init -q -b main repository
cd repository
git config user.name Lab
git config user.email lab@example.org
cp -r /usr/share/common-licenses /usr/bin/dd .
git add .
git commit -qm first
git mv common-licenses licenses
echo more >>licenses/BSD
git commit -qam second
git fsck --strict
git gc -q
