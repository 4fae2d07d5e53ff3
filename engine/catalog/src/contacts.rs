//! The record of the hosts that a machine has tried to reach. It is kept on the host, and a rewind does not change it.

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_net::policy::Refusal;
use belay_net::target::{Destination, Host};
use belay_store::{Json, Time};
use jiff::Timestamp;
use rusqlite::Row;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::log::{Event, LogKind};
use crate::rows::Rows;

/// A group of connections with the same host, port and outcome.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contact {
    pub host: String,
    pub port: u16,
    pub allowed: bool,
    /// Why the connections were refused.
    pub reason: Option<String>,
    /// The argument to `belay sandbox allow` that would permit the connections.
    pub remedy: Option<String>,
    pub count: u64,
    pub last_at: Timestamp,
}

impl Rows<'_> {
    /// The contacts on any branch after checkpoint `number` was taken, the latest first.
    pub fn contacts_since(&self, number: CheckpointNumber) -> Result<Vec<Contact>> {
        let read = |row: &Row| {
            let (Json::<Host>(host), port, Json::<Option<Refusal>>(refusal), count, Time(last_at)) =
                row.try_into()?;
            let destination = Destination { host, port };
            let remedy = refusal.as_ref().and_then(|refusal| refusal.remedy(&destination));
            Ok(Contact {
                host: destination.host.to_string(),
                port,
                allowed: refusal.is_none(),
                reason: refusal.map(|refusal| refusal.to_string()),
                remedy: remedy.map(|target| target.to_string()),
                count,
                last_at,
            })
        };

        let mut query = self.db.prepare_cached(
            "SELECT host, port, refusal, max(sum(count), 1), max(last_at) FROM contacts WHERE sandbox = ? AND before > ?
             GROUP BY host, port, refusal ORDER BY 5 DESC",
        )?;
        Ok(query.query_map((self.id, number), read)?.collect::<Result<_, _>>()?)
    }

    /// Records a contact made after checkpoint `after`, which may still be unfinished. `is_new` is false if an existing
    /// connection was used again.
    pub fn record_contact(
        &self,
        destination: &Destination,
        refusal: Option<&Refusal>,
        after: CheckpointNumber,
        is_new: bool,
    ) -> Result<()> {
        let mut insert = self.db.prepare_cached(
            "INSERT INTO contacts SELECT id, max(next_number, ?6 + 1), ?2, ?3, ?4, ?7, ?5 FROM sandboxes WHERE id = ?1
             ON CONFLICT DO UPDATE SET count = count + ?7, last_at = ?5 RETURNING count",
        )?;
        let values =
            (self.id, Json(&destination.host), destination.port, Json(refusal), Time::now(), after, is_new);
        if insert.query_row(values, |row| row.get::<_, u64>(0))? > 1 || !is_new {
            return Ok(());
        }
        let details = json!({
            "host": destination.to_string(),
            "allowed": refusal.is_none(),
            "reason": refusal.map(ToString::to_string),
            "remedy": refusal.and_then(|refusal| refusal.remedy(destination)),
        });
        self.log(Event::new(LogKind::Network, "belay", details))
    }
}
