//! The replication commands that answer at once: identification, histories and slots.

use walrelay_wal::History;
use walrelay_wire::replication::{CreateSlot, SlotRequest};
use walrelay_wire::reply::{self, Column};
use walrelay_wire::{Lsn, PgError, PgResult, PgVersion, SqlState, TimelineId};

use super::Sender;
use crate::audit::audit;
use crate::blocking::blocking;
use crate::logical::{NewSlot, require_database};
use crate::slots::SlotState;

const SLOT_COLUMNS: [Column<'_>; 4] = [
    Column::text("slot_name"),
    Column::text("consistent_point"),
    Column::text("snapshot_name"),
    Column::text("output_plugin"),
];

impl Sender<'_> {
    pub(super) fn row(&mut self, columns: &[Column<'_>], values: &[Option<&str>]) {
        reply::row_description(self.client.out(), columns);
        reply::data_row(self.client.out(), values);
    }

    pub(super) fn identify_system(&mut self) {
        let (layout, flushed) = (self.node.log.layout(), self.node.log.flushed());
        let timeline = match layout.version {
            PgVersion::V15 => Column::int4("timeline"),
            _ => Column::int8("timeline"),
        };
        let columns = [
            Column::text("systemid"),
            timeline,
            Column::text("xlogpos"),
            Column::text("dbname"),
        ];
        let values = [
            layout.system_id.to_string(),
            flushed.timeline.to_string(),
            flushed.lsn.to_string(),
        ];
        let [id, timeline, lsn] = values.each_ref().map(|value| Some(value.as_str()));
        self.row(
            &columns,
            &[id, timeline, lsn, self.backend.client.database.as_deref()],
        );
    }

    pub(super) fn show(&mut self, name: &str) -> PgResult<()> {
        let (name, value) = self.settings.show(name)?;
        self.row(&[Column::text(&name)], &[Some(&value)]);
        Ok(())
    }

    pub(super) async fn timeline_history(&mut self, timeline: TimelineId) -> PgResult<()> {
        reply::row_description(
            self.client.out(),
            &[Column::text("filename"), Column::text("content")],
        );
        let (name, log) = (History::file_name(timeline), self.node.log.clone());
        let Some(content) = blocking(move || log.history_file(timeline)).await? else {
            let message =
                format!("could not open file \"pg_wal/{name}\": No such file or directory");
            return Err(PgError::new(SqlState::UNDEFINED_FILE, message));
        };
        reply::data_row(self.client.out(), &[Some(name.as_bytes()), Some(&content)]);
        Ok(())
    }

    pub(super) async fn create_slot(&mut self, slot: CreateSlot) -> PgResult<()> {
        match slot.request {
            SlotRequest::Physical { reserve_wal } => {
                self.identity
                    .require_physical("create a physical replication slot")?;
                (self.node.logical.drop_orphan(&slot.name, self.backend.pid)).await?;
                let slots = &self.node.slots;
                slots
                    .create_physical(&slot.name, reserve_wal, slot.temporary, self.backend.pid)
                    .await?;
                self.slot_row(&slot.name, Lsn::INVALID, None, None);
                Ok(())
            }
            SlotRequest::Logical {
                plugin,
                two_phase,
                failover,
                snapshot,
            } => {
                let database = require_database(self.backend.client.database.as_deref())?;
                self.identity.require_database(database)?;
                self.create_logical(
                    NewSlot {
                        name: slot.name,
                        plugin,
                        database: database.to_owned(),
                        temporary: slot.temporary,
                        two_phase,
                        failover,
                    },
                    snapshot,
                )
                .await
            }
        }
    }

    /// The answer to `CREATE_REPLICATION_SLOT`.
    pub(super) fn slot_row(
        &mut self,
        name: &str,
        point: Lsn,
        snapshot: Option<&str>,
        plugin: Option<&str>,
    ) {
        self.row(
            &SLOT_COLUMNS,
            &[Some(name), Some(&point.to_string()), snapshot, plugin],
        );
    }

    pub(super) async fn read_slot(&mut self, name: &str) -> PgResult<()> {
        self.node.slots.consult(name).await;
        let columns = [
            Column::text("slot_type"),
            Column::text("restart_lsn"),
            Column::int8("restart_tli"),
        ];
        let state = self.node.slots.get(name).map(|slot| slot.state);
        if state
            .as_ref()
            .is_some_and(|state| state.logical().is_some())
        {
            let message = "cannot use READ_REPLICATION_SLOT with a logical replication slot";
            return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        let restart = state.as_ref().and_then(SlotState::position);
        let timeline = restart.map(|lsn| self.node.log.history().timeline_at(lsn).to_string());
        let restart = restart.map(|lsn| lsn.to_string());
        self.row(
            &columns,
            &[
                state.map(|_| "physical"),
                restart.as_deref(),
                timeline.as_deref(),
            ],
        );
        Ok(())
    }

    pub(super) async fn alter_slot(
        &mut self,
        name: &str,
        failover: Option<bool>,
        two_phase: Option<bool>,
    ) -> PgResult<()> {
        let slot = self.node.slots.usable_by(name, self.identity).await?;
        let held = self.node.slots.acquire_seen(&slot, self.backend.pid)?;
        self.node.logical.require_data(&held.state())?;
        held.update(|state| {
            let refuse = |message| Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
            let temporary = state.temporary;
            let Some(slot) = state.logical_mut() else {
                return refuse(
                    "cannot use ALTER_REPLICATION_SLOT with a physical replication slot",
                );
            };
            if temporary && failover == Some(true) {
                return refuse("cannot enable failover for a temporary replication slot");
            }
            slot.failover = failover.unwrap_or(slot.failover);
            if let Some(two_phase) = two_phase.filter(|&two_phase| two_phase != slot.two_phase) {
                // A transaction that was prepared before this point has not been sent as such.
                (slot.two_phase, slot.two_phase_at) =
                    (two_phase, slot.confirmed.filter(|_| two_phase));
            }
            state.generation += 1;
            Ok(())
        })?;
        audit!(
            held.holder(),
            "altered a slot",
            slot = name,
            failover,
            two_phase
        );
        Ok(held.save().await?)
    }

    pub(super) async fn drop_slot(&mut self, name: &str, wait: bool) -> PgResult<()> {
        let slot = self.node.slots.usable_by(name, self.identity).await?;
        let dropped = self.node.slots.drop_slot(&slot, self.backend.pid, wait);
        tokio::select! {
            biased;
            result = self.backend.interruptible(dropped) => result,
            // The wait ends with the client, or the slot could be dropped long after the client
            // gave up.
            left = self.client.closed(), if wait => Err(left),
        }
    }
}
