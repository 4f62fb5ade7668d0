//! Working through several URLs as coreutils does: a failure is reported, and the rest are still
//! done.

use std::io::ErrorKind;

use anyhow::ensure;
use flitfs_client::{Client, Error, Url};

use crate::session::Session;
use crate::{advice, output};

/// The connections for a command's operands, and whether any operand has failed.
pub(crate) struct Operands<'a> {
    session: &'a Session,
    /// One for each export, with the URL that first led there.
    clients: Vec<(Url, Client)>,
    has_failed: bool,
}

impl<'a> Operands<'a> {
    pub(crate) fn new(session: &'a Session) -> Self {
        Self {
            session,
            clients: Vec::new(),
            has_failed: false,
        }
    }

    /// Runs `work` on each URL in turn, and fails at the end if any has failed.
    pub(crate) async fn each(
        mut self,
        urls: &[Url],
        work: impl AsyncFn(&Client, &Url) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        for url in urls {
            let done = async { work(&self.connect(url).await?, url).await }.await;
            self.check(done)?;
        }
        self.finish()
    }

    pub(crate) async fn connect(&mut self, url: &Url) -> flitfs_client::Result<Client> {
        let known = self.clients.iter().find(|(first, client)| {
            (first.host(), first.port()) == (url.host(), url.port()) && client.covers(url.path())
        });
        if let Some((_, client)) = known {
            return Ok(client.clone());
        }
        let client = self.session.connect(url).await?;
        self.clients.push((url.clone(), client.clone()));
        Ok(client)
    }

    pub(crate) fn clients(&self) -> Vec<Client> {
        self.clients.iter().map(|(_, it)| it.clone()).collect()
    }

    /// Reports the failure of one file, and returns `None` for it. Any other failure ends the
    /// command, as when the output is closed, or when each further file would wait for a silent
    /// server again.
    pub(crate) fn check<T>(
        &mut self,
        result: Result<T, impl Into<anyhow::Error>>,
    ) -> anyhow::Result<Option<T>> {
        let error = match result {
            Ok(value) => return Ok(Some(value)),
            Err(error) => error.into(),
        };
        match error.downcast_ref::<Error>() {
            Some(failure) if failure.kind() != ErrorKind::TimedOut => {
                crate::report(&advice::explain(error.as_ref()));
                self.has_failed = true;
                Ok(None)
            }
            None if self.has_failed && error.is::<output::Closed>() => Err(crate::Reported.into()),
            _ => Err(error),
        }
    }

    pub(crate) fn finish(self) -> anyhow::Result<()> {
        ensure!(!self.has_failed, crate::Reported);
        Ok(())
    }
}
