//! Gathers the entries of exports files into directories and their rules.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::directory::{self, Directory};
use super::lexer::{self, Word};
use super::options::Draft;
use super::{Exports, ExportsError, Place, Remark, client};
use crate::policy::{Clients, Resolver, Rule};

pub(super) struct Reader<'a> {
    resolver: &'a dyn Resolver,
    /// Each with the places of its rules, which are still in the order of the file.
    directories: Vec<(Directory, Vec<Place>)>,
    positions: HashMap<PathBuf, usize>,
    /// For each directory's position and each client's name, the position of the rule.
    named: HashMap<(usize, String), usize>,
    clients: HashMap<String, Result<Clients, String>>,
    warnings: Vec<Remark>,
    errors: Vec<Remark>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(resolver: &'a dyn Resolver) -> Self {
        Self {
            resolver,
            directories: Vec::new(),
            positions: HashMap::new(),
            named: HashMap::new(),
            clients: HashMap::new(),
            warnings: Vec::new(),
            errors: Vec::new(),
        }
    }

    pub(super) fn read_file(&mut self, path: &Path) {
        let file = Arc::new(path.to_owned());
        let at = |line| Place {
            file: file.clone(),
            line,
        };
        let entries = load(path)
            .map_err(|error| at(0).remark(format_args!("cannot read it: {error}")))
            .and_then(|text| lexer::split(&text).map_err(|(line, why)| at(line).remark(why)));
        match entries {
            Ok(entries) => entries.iter().for_each(|words| self.read_entry(words, at)),
            Err(error) => self.errors.push(error),
        }
    }

    pub(super) fn read_directory(&mut self, path: &Path) {
        match extra_files(path) {
            Ok(files) => files.iter().for_each(|file| self.read_file(file)),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => {
                let (file, line) = (Arc::new(path.to_owned()), 0);
                let error = Place { file, line }.remark(format_args!("cannot read it: {error}"));
                self.errors.push(error);
            }
        }
    }

    pub(super) fn finish(mut self) -> Result<Exports, ExportsError> {
        for position in 0..self.directories.len() {
            self.check_unresolved(position);
            self.check_nesting(position);
            self.check_symlinks(position);
        }
        self.errors.dedup();
        self.warnings.dedup();
        if !self.errors.is_empty() {
            return Err(ExportsError(self.errors));
        }
        let sort = |(mut directory, _): (Directory, _)| {
            directory.rules.sort_by_key(|rule| rule.clients.rank());
            directory
        };
        Ok(Exports {
            directories: self.directories.into_iter().map(sort).collect(),
            warnings: self.warnings,
        })
    }

    /// A path, then default options and clients in any order.
    fn read_entry(&mut self, words: &[Word], at: impl Fn(usize) -> Place) {
        let (path, start) = (
            Path::new(OsStr::from_bytes(&words[0].bytes)),
            at(words[0].line),
        );
        if !path.is_absolute() {
            let why = "is no absolute path; to continue an entry, end the line before with \\";
            return self
                .errors
                .push(start.remark(format_args!("{path:?} {why}")));
        }
        let mut defaults = Draft::DEFAULT;
        for word in &words[1..] {
            let (text, place) = (String::from_utf8_lossy(&word.bytes), at(word.line));
            let read = match text.strip_prefix('-') {
                Some(list) => self.apply(&mut defaults, list, &place),
                None => self.read_client(path, &text, defaults.clone(), &place),
            };
            if let Err(why) = read {
                return self.errors.push(place.remark(why));
            }
        }
        if words[1..]
            .last()
            .is_none_or(|it| it.bytes.starts_with(b"-"))
            && let Err(why) = self.read_client(path, "", defaults, &start)
        {
            self.errors.push(start.remark(why));
        }
    }

    /// `NAME` or `NAME(OPTIONS)`.
    fn read_client(
        &mut self,
        path: &Path,
        text: &str,
        mut draft: Draft,
        place: &Place,
    ) -> Result<(), String> {
        let (mut name, list) = text.split_once('(').unwrap_or((text, ")"));
        let list = list.strip_suffix(')').ok_or_else(|| {
            format!("{text:?} does not end with \")\"; a list of options has no spaces")
        })?;
        self.apply(&mut draft, list, place)?;
        if name.is_empty() {
            name = "*";
            self.warnings.push(place.remark(match text {
                "" => format!("no client is named, so {path:?} is exported to every host"),
                _ => format!("no client comes right before {text:?}, so it is for every host"),
            }));
        }
        let rule = Rule {
            options: draft.finish()?,
            clients: self.parse_client(name, place)?,
            name: name.to_owned(),
        };
        let needed = (draft.mount_point.as_deref()).map(|it| match it.as_os_str().is_empty() {
            true => path,
            false => it,
        });
        if let Some(needed) = needed.filter(|it| !directory::is_mount_point(it)) {
            let why = format!("{path:?} is left out, as nothing is mounted on {needed:?}");
            self.warnings.push(place.remark(why));
            return Ok(());
        }
        self.add(path, rule, place)
    }

    fn apply(&mut self, draft: &mut Draft, list: &str, place: &Place) -> Result<(), String> {
        let warnings = draft.apply(list)?.into_iter();
        self.warnings.extend(warnings.map(|why| place.remark(why)));
        Ok(())
    }

    /// Looks each name up once.
    fn parse_client(&mut self, name: &str, place: &Place) -> Result<Clients, String> {
        let parse = || {
            let clients = client::parse(name, self.resolver)?;
            if matches!(&clients, Clients::Netgroup(it) if self.resolver.netgroup(it).is_err()) {
                let why = format!("the netgroup {name:?} cannot be found");
                self.warnings.push(place.remark(why));
            }
            Ok(clients)
        };
        let known = self.clients.entry(name.to_owned());
        known.or_insert_with(parse).clone()
    }

    fn add(&mut self, path: &Path, rule: Rule, place: &Place) -> Result<(), String> {
        let found =
            Directory::find(path).map_err(|why| format!("cannot export {path:?}: {why}"))?;
        let next = self.directories.len();
        let position = *self.positions.entry(found.paths[0].clone()).or_insert(next);
        if position == next {
            self.directories.push((found, Vec::new()));
        }
        let (directory, places) = &mut self.directories[position];
        directory.add_path(path);
        let (name, next) = (&rule.name, places.len());
        let first = *self.named.entry((position, name.clone())).or_insert(next);
        if first == next {
            directory.rules.push(rule);
            places.push(place.clone());
        } else if directory.rules[first] != rule {
            let first = &places[first];
            return Err(format!(
                "{path:?} is exported to {name} with other options at {first}"
            ));
        }
        Ok(())
    }

    /// A host without an address is left out, unless it could then get more under another rule.
    fn check_unresolved(&mut self, position: usize) {
        let (directory, places) = &self.directories[position];
        for (rule, place) in directory.rules.iter().zip(places) {
            if rule.clients != Clients::Host(Vec::new()) {
                continue;
            }
            let is_wider = |other: &&Rule| {
                !matches!(other.clients, Clients::Host(_))
                    && !other.options.is_within(&rule.options)
            };
            let lost = format!("the host {:?} cannot be looked up", rule.name);
            match directory.rules.iter().find(is_wider) {
                Some(Rule { name, .. }) => self.errors.push(place.remark(format_args!(
                    "{lost}, and could get more than it should as one of {name}"
                ))),
                None => (self.warnings).push(place.remark(format_args!("{lost}, and is left out"))),
            }
        }
    }

    /// A client that can put a symlink in the path of an export could have anything exported.
    fn check_symlinks(&mut self, position: usize) {
        let (directory, places) = &self.directories[position];
        let is_writable = |path: &Path| {
            let export = self.positions.get(path).map(|&it| &self.directories[it].0);
            export.is_some_and(|it| it.rules.iter().any(|rule| rule.options.writable))
        };
        let is_in_reach = |link: &&Path| {
            let dir = link.parent().and_then(|dir| dir.canonicalize().ok());
            dir.is_some_and(|dir| dir.ancestors().any(is_writable))
        };
        let steps = directory.paths[1..].iter().flat_map(|it| it.ancestors());
        if let Some(link) = steps.filter(|it| it.is_symlink()).find(is_in_reach) {
            self.errors.push(places[0].remark(format_args!(
                "clients could have made the symlink {link:?}; if it is yours, export {:?}",
                directory.paths[0]
            )));
        }
    }

    /// A lookup enters another export only at a mount point.
    fn check_nesting(&mut self, position: usize) {
        let (inner, places) = &self.directories[position];
        let outer = inner.paths[0].ancestors().skip(1);
        let outer = outer.filter_map(|path| Some(&self.directories[*self.positions.get(path)?].0));
        let hides = |outer: &&Directory| outer.mount == inner.mount && outer.rules != inner.rules;
        if let Some(outer) = outer.into_iter().find(hides) {
            let (inner, outer) = (&inner.paths[0], &outer.paths[0]);
            self.warnings.push(places[0].remark(format_args!(
                "{inner:?} is no mount point, so as with nfsd, clients of {outer:?} reach it with \
                 that export's options, unless they mount it with NFSv3"
            )));
        }
    }
}

fn load(path: &Path) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    (File::open(path)?.take(FILE_BYTES_MAX + 1)).read_to_end(&mut text)?;
    match text.len() as u64 <= FILE_BYTES_MAX {
        true => Ok(text),
        false => Err(io::Error::other("it is longer than 16 MiB")),
    }
}

/// In the order of their names, with numbers by value: `9.exports` comes before `10.exports`.
fn extra_files(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(directory)? {
        let name = entry?.file_name();
        let bytes = name.as_bytes();
        if bytes.ends_with(b".exports") && bytes[0] != b'.' && !directory.join(&name).is_dir() {
            names.push(name);
        }
    }
    names.sort_by_cached_key(|name| {
        let runs = (name.as_bytes()).chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
        // A leading zero makes a fraction, which comes first whatever its length.
        let key = |run: &[u8]| match run[0] {
            b'1'..=b'9' => (b'1', run.len(), run.to_vec()),
            first => (first, 0, run.to_vec()),
        };
        Vec::from_iter(runs.map(key))
    });
    Ok(names.iter().map(|name| directory.join(name)).collect())
}

const FILE_BYTES_MAX: u64 = 16 << 20;
