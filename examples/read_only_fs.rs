//! Implements a minimal read-only file system, and serves it over RDMA and TCP on any free ports.

use flitfs_server::{Server, fs::*};

const FILES: [(&str, &[u8]); 2] = [("hello", b"Hello, world!\n"), ("empty", b"")];
const ROOT: u64 = 1;
/// The number of the first file. A file's number is also its cookie in the listing.
const FIRST: u64 = Cookie::MIN.0;

struct Table;
type Cx<'a> = Context<'a>;

impl FileSystem for Table {
    type Node = u64;

    fn root(&self) -> FileId {
        ROOT.into()
    }

    async fn resolve(&self, cx: &Cx<'_>, id: &FileId) -> Result<(u64, Attributes)> {
        let node = id.to_u64().ok_or(Error::Stale)?;
        Ok((node, self.attributes(cx, &node).await?))
    }

    async fn attributes(&self, _: &Cx<'_>, &node: &u64) -> Result<Attributes> {
        if node == ROOT {
            return Ok(Attributes::new(FileType::Directory, ROOT, 0o555));
        }
        let mut attributes = Attributes::new(FileType::Regular, node, 0o444);
        attributes.size = contents(node)?.len() as u64;
        Ok(attributes)
    }

    async fn lookup(&self, cx: &Cx<'_>, _: &u64, name: Name<'_>) -> Result<Entry> {
        let index = FILES.iter().position(|file| Name::new(file.0) == Ok(name));
        let node = FIRST + index.ok_or(Error::NotFound)? as u64;
        let id = node.into();
        let attributes = self.attributes(cx, &node).await?;
        Ok(Entry { id, attributes })
    }

    async fn parent(&self, cx: &Cx<'_>, _: &u64) -> Result<Entry> {
        let id = ROOT.into();
        let attributes = self.attributes(cx, &ROOT).await?;
        Ok(Entry { id, attributes })
    }

    async fn read_dir(&self, _: &Cx<'_>, _: &u64, after: Cookie, out: &mut Listing) -> Result<()> {
        for (node, (name, _)) in (FIRST..).zip(FILES).filter(|&(node, _)| node > after.0) {
            let name = Name::new(name).expect("the names are valid");
            out.extend([DirEntry::new(name, node, Cookie(node))]);
        }
        Ok(())
    }

    async fn read(&self, _: &Cx<'_>, &node: &u64, offset: u64, len: usize) -> Result<Bytes> {
        let rest = contents(node)?.get(offset as usize..).unwrap_or_default();
        Ok(rest[..len.min(rest.len())].into())
    }
}

fn contents(node: u64) -> Result<&'static [u8]> {
    let file = FILES.get(node.wrapping_sub(FIRST) as usize);
    Ok(file.ok_or(Error::Stale)?.1)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let server = Server::builder().any_ports().start(Table.into())?;
    let ports = server.ports();
    let (rdma, udp) = ports.rdma.zip(ports.udp).ok_or("RoCE is not served")?;
    println!("nfs://127.0.0.1:{}/ {rdma} {udp}", ports.tcp);
    eprintln!("Those are the URL, the RDMA port and the UDP port. Press Enter to stop.");
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}
