//! Checks that imports point down: no two modules of a crate depend on each other, however
//! indirectly.
//!
//! A module may use what its ancestors define, as one that adds methods to its parent's type does.
//! Test and fuzzing modules do not count.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, UseTree};

#[test]
fn no_crate_has_an_import_cycle() {
    let crates = fs::read_dir("crates").unwrap();
    let libraries = crates.map(|it| it.unwrap().path().join("src/lib.rs"));
    let mut report = String::new();
    for root in libraries.chain(["src/main.rs".into(), "python/src/lib.rs".into()]) {
        let imports = Crate::read(&root).imports();
        for ((from, to), names) in &imports {
            if reaches(&imports, to, from, &mut BTreeSet::new()) {
                let root = root.display();
                let from = from.join("::");
                let to = to.join("::");
                report += &format!("{root}: {from} -> {to} {names:?}\n");
            }
        }
    }
    assert!(report.is_empty(), "these imports form cycles:\n{report}");
}

#[test]
fn no_front_end_of_the_server_imports_another() {
    let is_front_end =
        |path: &Segments| ["mount", "nlm", "rpcbind", "v3", "v4"].contains(&&*path.join("::"));
    let mut imports = Crate::read("crates/server/src/lib.rs".as_ref()).imports();
    imports.retain(|(from, to), _| is_front_end(from) && is_front_end(to));
    assert_eq!(imports, Imports::new());
}

type Segments = Vec<String>;

/// For two modules with the same parent, the names that the first takes from the second.
type Imports = BTreeMap<(Segments, Segments), BTreeSet<String>>;

fn reaches<'a>(
    imports: &'a Imports,
    start: &'a Segments,
    goal: &Segments,
    seen: &mut BTreeSet<&'a Segments>,
) -> bool {
    let mut next = imports.keys().filter(|(from, _)| from == start);
    start == goal || seen.insert(start) && next.any(|(_, to)| reaches(imports, to, goal, seen))
}

/// The modules of a crate, by their paths.
#[derive(Default)]
struct Crate(BTreeMap<Segments, Module>);

#[derive(Default)]
struct Module {
    /// The modules that it declares, and that have files of their own.
    children: Vec<String>,
    /// Every path that it names.
    paths: Vec<Segments>,
    /// What its `use` items bind.
    bindings: BTreeMap<String, Segments>,
}

impl Crate {
    fn read(root: &Path) -> Self {
        let mut this = Self::default();
        this.add(Vec::new(), root, root.parent().unwrap());
        this
    }

    fn add(&mut self, path: Segments, file: &Path, children_dir: &Path) {
        let mut module = Module::default();
        module.visit_file(&syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap());
        for child in &module.children {
            let dir = children_dir.join(child);
            let files = [dir.with_extension("rs"), dir.join("mod.rs")];
            let file = files.iter().find(|it| it.exists()).unwrap();
            self.add(
                [&path[..], std::slice::from_ref(child)].concat(),
                file,
                &dir,
            );
        }
        self.0.insert(path, module);
    }

    fn imports(&self) -> Imports {
        let mut imports = Imports::new();
        for (from, module) in &self.0 {
            for path in &module.paths {
                let to = self.resolve(from, path);
                if let Some(depth) = from.iter().zip(&to).position(|(a, b)| a != b) {
                    let siblings = (from[..=depth].to_vec(), to[..=depth].to_vec());
                    imports
                        .entry(siblings)
                        .or_default()
                        .extend(path.last().cloned());
                }
            }
        }
        imports
    }

    /// The module that defines what `path` names in the module `from`. For a name of another crate,
    /// that is the module which imports it.
    fn resolve(&self, from: &Segments, path: &[String]) -> Segments {
        let mut at = from.clone();
        for (index, segment) in path.iter().enumerate() {
            let module = &self.0[&at];
            match segment.as_str() {
                "crate" => at.clear(),
                "super" => _ = at.pop(),
                "self" => {}
                _ if module.children.contains(segment) => at.push(segment.clone()),
                _ => {
                    let Some(bound) = module.bindings.get(segment).filter(|_| index > 0) else {
                        break;
                    };
                    return self.resolve(&at, &[bound, &path[index + 1..]].concat());
                }
            }
        }
        at
    }
}

impl Module {
    fn add_use(&mut self, prefix: &[String], tree: &UseTree) {
        let below = |ident: &syn::Ident| [prefix, &[ident.to_string()]].concat();
        let (name, path) = match tree {
            UseTree::Path(it) => return self.add_use(&below(&it.ident), &it.tree),
            UseTree::Group(it) => return it.items.iter().for_each(|it| self.add_use(prefix, it)),
            UseTree::Glob(_) => return self.paths.push(prefix.to_vec()),
            UseTree::Name(it) => (&it.ident, below(&it.ident)),
            UseTree::Rename(it) => (&it.rename, below(&it.ident)),
        };
        self.bindings.insert(name.to_string(), path.clone());
        self.paths.push(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        let is_conditional = item.attrs.iter().any(|it| it.path().is_ident("cfg"));
        if item.content.is_none() && !is_conditional {
            self.children.push(item.ident.to_string());
        }
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = path.segments.iter().map(|it| it.ident.to_string());
        self.paths.push(segments.collect());
        visit::visit_path(self, path);
    }
}
