//! Works out which entries can be served in the machine's current state.
//!
//! A client that cannot be served is left out. Its hosts must then neither match a wider client,
//! nor reach the directory through an outer export. An [`Exclusion`] records that. If it is not
//! known which hosts the client means, every client that could include them is left out too, unless
//! it allows no more than the unknown one.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::entry::{ClientSpec, ExportEntry};
use super::{
    Diagnostic, ExportedDirectory, Exports, MountSnapshot, MountedPath, OpenResults, ParsedFiles,
    SourceLine,
};
use crate::hang_guard::NO_ANSWER;
use crate::policy::{Clients, Exclusion, Options, Rule};

/// Makes some directories ready to be served, and reports the result for each.
pub(crate) type DirectoryOpener<'a> = dyn FnMut(&[MountedPath]) -> OpenResults + 'a;

struct Planner<'a> {
    plans: Vec<DirectoryPlan<'a>>,
    /// The position in `plans` of each canonical path.
    positions: HashMap<&'a Path, usize>,
    warnings: Vec<Diagnostic>,
    errors: Vec<Diagnostic>,
}

/// The clients of one directory, from all entries that lead to it.
struct DirectoryPlan<'a> {
    /// The canonical path, followed by any other paths by which the file names the directory.
    paths: Vec<PathBuf>,
    /// The clients in the order of the file, each with whether it is served.
    clients: Vec<(&'a ClientSpec, bool)>,
    /// Clients of outer exports that must be kept out, because they could include the hosts of a
    /// client that is left out.
    outer: Vec<Clients>,
    /// Whether the directory is left out because a file system does not answer.
    is_awaited: bool,
    /// The lines of those entries and their clients.
    sources: BTreeSet<&'a SourceLine>,
}

impl Exports {
    /// Plans what to serve of `files`, and calls `open` for those directories. For a path that does
    /// not answer, the mount in `earlier` is assumed.
    pub(crate) fn plan(
        files: Arc<ParsedFiles>,
        earlier: &MountSnapshot,
        open: &mut DirectoryOpener,
    ) -> Self {
        let mut planner = Planner {
            plans: Vec::new(),
            positions: HashMap::new(),
            warnings: files.warnings.clone(),
            errors: files.errors.clone(),
        };
        planner.add_entries(&files.entries);
        let mount_snapshot = earlier.refresh(planner.paths());
        for position in 0..planner.plans.len() {
            planner.check_mount_points(position, &mount_snapshot);
            planner.check_duplicates(position);
            planner.check_unknown_hosts(position);
        }
        let wanted = planner
            .plans
            .iter()
            .filter(|plan| plan.first_served().is_some());
        let results =
            open(&Vec::from_iter(wanted.filter_map(|plan| {
                mount_snapshot.mounted_path(&plan.paths[0])
            })));
        // Check the mount points again. If a disk was unmounted meanwhile, `open` has opened the
        // directory beneath it.
        let later = mount_snapshot.refresh(planner.mount_points());
        let mut needs_retry = mount_snapshot.is_partial || later.is_partial;
        for position in 0..planner.plans.len() {
            needs_retry |= !planner.check_directory(position, &results);
            planner.check_mount_points(position, &later);
        }
        for position in 0..planner.plans.len() {
            planner.check_nesting(position, &mount_snapshot);
        }
        for diagnostics in [&mut planner.errors, &mut planner.warnings] {
            let mut seen = HashSet::new();
            diagnostics.retain(|diagnostic| seen.insert(diagnostic.clone()));
            diagnostics.sort_by(|a, b| a.source.cmp(&b.source));
        }
        for plan in &mut planner.plans {
            plan.clients.sort_by_key(|(client, _)| client.rank());
        }
        Self {
            directories: planner
                .plans
                .iter()
                .filter_map(DirectoryPlan::served)
                .collect(),
            exclusions: planner
                .plans
                .iter()
                .filter_map(|plan| plan.exclusion(&planner.errors, &planner.warnings))
                .collect(),
            warnings: planner.warnings,
            errors: planner.errors,
            files,
            mount_snapshot,
            needs_retry,
        }
    }
}

impl<'a> Planner<'a> {
    fn add_entries(&mut self, entries: &'a [ExportEntry]) {
        let may_write = |client: &ClientSpec| {
            client
                .options
                .as_ref()
                .is_none_or(|options| options.is_ever_writable())
        };
        let writable = entries
            .iter()
            .filter(|entry| entry.clients.iter().any(may_write));
        let writable: HashSet<&Path> = writable.map(|entry| &*entry.location.path).collect();
        let is_in_reach =
            |link: &&PathBuf| link.ancestors().skip(1).any(|dir| writable.contains(dir));
        for entry in entries {
            // A client that can put a symlink in an export's path could have anything exported.
            match entry.location.symlinks.iter().find(is_in_reach) {
                None => self.add(entry, &entry.location.path, true),
                Some(link) => {
                    self.errors.push(entry.source.diagnostic(format_args!(
                        "clients could have made the symlink {link:?}; if it is yours, export {:?}",
                        entry.location.path
                    )));
                    self.add(entry, link, false);
                }
            }
        }
    }

    fn add(&mut self, entry: &'a ExportEntry, path: &'a Path, is_trusted: bool) {
        let position = *self.positions.entry(path).or_insert(self.plans.len());
        if position == self.plans.len() {
            self.plans.push(DirectoryPlan {
                paths: vec![path.to_owned()],
                clients: Vec::new(),
                outer: Vec::new(),
                is_awaited: false,
                sources: BTreeSet::new(),
            });
        }
        let plan = &mut self.plans[position];
        let written = &entry.location.written;
        let is_plain = !written
            .components()
            .any(|part| part == Component::ParentDir);
        if is_trusted && is_plain && !plan.paths.contains(written) {
            plan.paths.push(written.clone());
        }
        plan.sources.insert(&entry.source);
        for client in &entry.clients {
            plan.sources.insert(&client.source);
            let is_whole = client.known_hosts().is_some() && client.options.is_some();
            plan.clients.push((client, is_trusted && is_whole));
        }
    }

    fn paths(&self) -> impl Iterator<Item = &Path> + Clone {
        let directories = self.plans.iter().map(|plan| &*plan.paths[0]);
        directories.chain(self.mount_points())
    }

    fn mount_points(&self) -> impl Iterator<Item = &Path> + Clone {
        let clients = self.plans.iter().flat_map(|plan| &plan.clients);
        clients.filter_map(|(client, _)| Some(&*client.mount_point.as_ref()?.path))
    }

    /// Leaves out the clients whose `mountpoint` option is not satisfied.
    fn check_mount_points(&mut self, position: usize, mount_snapshot: &MountSnapshot) {
        let plan = &mut self.plans[position];
        for (client, is_served) in &mut plan.clients {
            let Some(needed) = client.mount_point.as_ref().map(|location| &location.path) else {
                continue;
            };
            let why = match mount_snapshot.is_mount_point(needed) {
                Some(true) => continue,
                Some(false) => format!("nothing is mounted on {needed:?}"),
                None => {
                    plan.is_awaited = true;
                    format!("the file system of {needed:?} does not answer")
                }
            };
            let why = format!("{:?} is left out, as {why}", plan.paths[0]);
            self.warnings.push(client.source.diagnostic(why));
            *is_served = false;
        }
    }

    /// Merges the rules that name the same client. The first is kept, and is served only if it
    /// allows no more than the later ones.
    fn check_duplicates(&mut self, position: usize) {
        let plan = &mut self.plans[position];
        let mut firsts = HashMap::new();
        let mut kept: Vec<(&ClientSpec, bool)> = Vec::new();
        for &(client, is_served) in &plan.clients {
            let first = *firsts.entry(&client.name).or_insert(kept.len());
            let Some((first, is_first_served)) = kept.get_mut(first) else {
                kept.push((client, is_served));
                continue;
            };
            *is_first_served &= is_served && allows_no_more_than(&first.options, client);
            if first.options.is_some()
                && client.options.is_some()
                && first.options != client.options
            {
                self.errors.push(client.source.diagnostic(format_args!(
                    "{:?} is exported to {} with other options at {}",
                    plan.paths[0],
                    client.name.escape_debug(),
                    first.source
                )));
            }
        }
        plan.clients = kept;
    }

    /// Handles the clients whose hosts are unknown. Any host could be one of them, so no host may
    /// get more access than such a client would have had.
    fn check_unknown_hosts(&mut self, position: usize) {
        let mut unknown = self.plans[position].clients.clone();
        unknown.retain(|(client, _)| client.known_hosts().is_none());
        for (client, _) in unknown {
            let mut wider = self.leave_out_wider(position, client);
            wider.extend(self.keep_out_outer(position, client));
            let name = &client.name;
            let path = &self.plans[position].paths[0];
            let lost = match client.hosts {
                Some(_) if name.starts_with('@') => {
                    format!("the netgroup {name:?} cannot be found")
                }
                Some(_) => format!("the host {name:?} cannot be looked up"),
                None => format!("it is not known which hosts {name:?} means"),
            };
            if !wider.is_empty() {
                self.errors.push(client.source.diagnostic(format_args!(
                    "{lost}, and could get more than it should as one of {}; \
                     so {path:?} is left out for those too",
                    wider.join(", ")
                )));
            } else if client.is_unresolved() && client.options.is_some() {
                let why = format!("{lost}, and is left out");
                self.warnings.push(client.source.diagnostic(why));
            }
        }
    }

    /// Leaves out those of the directory's clients that are sets of hosts, could match after
    /// `unknown`, and allow more than it. Returns their names.
    fn leave_out_wider(&mut self, position: usize, unknown: &ClientSpec) -> Vec<&'a str> {
        let mut names = Vec::new();
        if unknown.is_kerberos() {
            return names;
        }
        for &mut (other, ref mut is_served) in &mut self.plans[position].clients {
            let could_follow = other.rank() >= unknown.rank().max(1);
            if *is_served && could_follow && !allows_no_more_than(&other.options, unknown) {
                *is_served = false;
                names.push(other.name.as_str());
            }
        }
        names
    }

    /// Keeps out the clients of outer exports that allow more than `unknown`. Returns their names.
    fn keep_out_outer(&mut self, position: usize, unknown: &ClientSpec) -> Vec<&'a str> {
        let outer = self.outer_plans(position).flat_map(|plan| &plan.clients);
        let outer = Vec::from_iter(outer.map(|&(client, _)| client));
        let kept_out = &mut self.plans[position].outer;
        let mut names = Vec::new();
        for other in outer {
            if let Some(hosts) = other.known_hosts()
                && other.options.is_some()
                && !allows_no_more_than(&other.options, unknown)
                && !kept_out.contains(hosts)
            {
                kept_out.push(hosts.clone());
                names.push(other.name.as_str());
            }
        }
        names
    }

    /// Leaves the directory out if it has clients to serve but could not be opened. Returns `false`
    /// in that case.
    fn check_directory(&mut self, position: usize, results: &OpenResults) -> bool {
        let plan = &mut self.plans[position];
        let (first, why) = match (plan.first_served(), results.get(&plan.paths[0])) {
            (None, _) | (_, Some(Ok(()))) => return true,
            (Some(first), Some(Err(why))) => (first, why.as_str()),
            (Some(first), None) => (first, NO_ANSWER),
        };
        let why = format!("cannot export {:?}: {why}", plan.paths[0]);
        self.errors.push(first.source.diagnostic(why));
        plan.is_awaited = !results.contains_key(&plan.paths[0]);
        for (_, is_served) in &mut plan.clients {
            *is_served = false;
        }
        false
    }

    /// Warns of a nested export that is not a mount point. LOOKUP enters another export only at a
    /// mount point, so the outer export's options apply to it.
    fn check_nesting(&mut self, position: usize, mount_snapshot: &MountSnapshot) {
        let plan = &self.plans[position];
        let Some(inner) = plan.served() else { return };
        let hides = |outer: &ExportedDirectory| {
            outer.rules != inner.rules
                && mount_snapshot.are_on_one_mount([&outer.paths[0], &inner.paths[0]])
        };
        let around = self.outer_plans(position).filter_map(DirectoryPlan::served);
        let Some(outer) = around.into_iter().find(hides) else {
            return;
        };
        let inner = &inner.paths[0];
        let outer = &outer.paths[0];
        let why = format!(
            "{inner:?} is not a mount point, so as with nfsd, clients of {outer:?} reach it with \
             that export's options, unless they mount it with NFSv3"
        );
        self.warnings.push(plan.clients[0].0.source.diagnostic(why));
    }

    fn outer_plans(&self, position: usize) -> impl Iterator<Item = &DirectoryPlan<'a>> {
        let above = self.plans[position].paths[0].ancestors().skip(1);
        above.filter_map(|path| Some(&self.plans[*self.positions.get(path)?]))
    }
}

impl<'a> DirectoryPlan<'a> {
    fn first_served(&self) -> Option<&'a ClientSpec> {
        let first = self.clients.iter().find(|(_, is_served)| *is_served)?;
        Some(first.0)
    }

    fn served(&self) -> Option<ExportedDirectory> {
        let rule = |&(client, is_served): &(&ClientSpec, bool)| {
            Some(Rule {
                name: client.name.clone(),
                clients: client.known_hosts().filter(|_| is_served)?.clone(),
                options: client.options.clone()?,
            })
        };
        let rules = Vec::from_iter(self.clients.iter().filter_map(rule));
        let served = self.clients.iter().filter(|(_, is_served)| *is_served);
        let mount_points = served.filter_map(|(client, _)| client.mount_point.as_ref());
        (!rules.is_empty()).then(|| ExportedDirectory {
            paths: self.paths.clone(),
            rules,
            mount_points: mount_points.map(|location| location.path.clone()).collect(),
        })
    }

    /// `errors` and `warnings` must be sorted by their lines.
    fn exclusion(&self, errors: &[Diagnostic], warnings: &[Diagnostic]) -> Option<Exclusion> {
        let mut left_out = self.clients.iter().filter(|(_, is_served)| !is_served);
        if left_out.clone().next().is_none() && self.outer.is_empty() {
            return None;
        }
        let own = self.clients.iter();
        let own =
            own.filter_map(|(client, is_served)| Some((client.known_hosts()?.clone(), *is_served)));
        let outer = self.outer.iter().map(|hosts| (hosts.clone(), false));
        Some(Exclusion {
            path: self.paths[0].clone(),
            clients: own.chain(outer).collect(),
            is_root: left_out.any(|(client, _)| client.is_root),
            is_awaited: self.is_awaited,
            causes: [errors, warnings]
                .iter()
                .flat_map(|all| self.own_among(all))
                .collect(),
        })
    }

    /// The text of those of the sorted `diagnostics` that are about this directory's lines.
    fn own_among(&self, diagnostics: &[Diagnostic]) -> impl Iterator<Item = String> {
        let about = |&source: &&'a SourceLine| {
            let first = diagnostics.partition_point(|it| it.source < *source);
            diagnostics[first..]
                .iter()
                .take_while(move |it| it.source == *source)
        };
        self.sources
            .iter()
            .flat_map(about)
            .map(Diagnostic::to_string)
    }
}

/// Whether `options` are known to allow no more than those of `client`.
fn allows_no_more_than(options: &Option<Options>, client: &ClientSpec) -> bool {
    let both = options.as_ref().zip(client.options.as_ref());
    both.is_some_and(|(options, limit)| options.allows_no_more_than(limit))
}
