//! `migrate steps --endpoints`.

use std::time::Duration;

use super::{Command, Outcome, Work};
use crate::client::Connection;
use crate::error::Result;
use crate::http::Http;
use crate::online::Store;
use crate::site::{LiveLedger, Steps};
use crate::version::Minor;

pub async fn run(command: &Command, steps: &Steps, connection: &Connection) -> Result<Outcome> {
    let store = Store::connect(connection).await?.with_rate(command.run_args().and_then(|args| args.rate));
    let mut live = LiveLedger::read(&store).await?;
    // While the cluster version is behind this member's, that version's steps are neither applied nor reverted.
    let member = store.version().await?;
    let cluster = match cluster_version(connection).await? {
        Some(cluster) => cluster,
        None => store.lowest_version().await.map_err(|error| error.within("cannot tell the cluster's version"))?,
    };
    let version = live.ledger.reached().map_or(cluster, |reached| reached.max(cluster)).min(member);
    Ok(match command.work(steps, &live.ledger, version)? {
        Work::Show(status) => Outcome::Status(status),
        Work::Rehearse(due) => {
            Outcome::Ran { dry_run: true, steps: steps.rehearse_online(&store, &live.ledger, &due).await? }
        }
        Work::Run(due) => Outcome::Ran { dry_run: false, steps: steps.run_due_online(&store, live, &due).await? },
        Work::Record(name, record) => {
            let forgotten = record.is_none();
            live.set(&store, name, record.map(|record| *record)).await?;
            Outcome::Recorded { step: name.into(), forgotten }
        }
    })
}

/// None where no endpoint serves HTTP, as with `--listen-client-http-urls`.
async fn cluster_version(connection: &Connection) -> Result<Option<Minor>> {
    let http = Http::new(connection)?;
    let patience = connection.command_timeout.unwrap_or(Duration::from_secs(30));
    for endpoint in &connection.endpoints {
        if let Ok(Ok(version @ Some(_))) = tokio::time::timeout(patience, http.cluster_version(endpoint)).await {
            return Ok(version);
        }
    }
    Ok(None)
}
