//! What `meshplan train` prints at the end.

use std::{path::Path, time::Duration};

use bytesize::ByteSize;
use fsdp::{Step, Traffic, Volume, transformer};
use meshplan::text;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::Settings;
use crate::{
    estimate::MeshJson,
    output::{self, BOLD, Report},
    ranks::Run,
};

/// The table has the first step, and about this many more.
const ROWS: usize = 10;

pub struct Trained<'a, 'r> {
    pub settings: &'a Settings,
    pub run: &'r Run,
    /// `None` if the ranks failed.
    pub trained: Option<transformer::Run>,
    pub elapsed: Duration,
}

pub struct Merged<'a> {
    pub step: u64,
    pub file: &'a Path,
}

fn kinds(traffic: Traffic) -> [(&'static str, Volume); 4] {
    [
        ("all_gather", traffic.all_gather),
        ("reduce_scatter", traffic.reduce_scatter),
        ("all_reduce", traffic.all_reduce),
        ("scalars", traffic.scalars),
    ]
}

impl Trained<'_, '_> {
    fn size(&self, axis: &str) -> Option<u32> {
        Some(self.run.plan.as_ref()?.axis(axis).ok()?.size())
    }

    fn strategy(&self) -> Option<&'static str> {
        Some(self.run.plan.as_ref()?.strategy()?.name())
    }

    fn steps(&self) -> &[Step] {
        self.trained.as_ref().map_or(&[], |trained| &trained.steps)
    }

    fn heading(&self) -> Option<String> {
        Some(format!(
            "{BOLD}{} on {}{BOLD:#}: dp_replicate {} × dp_shard {}, back end {}\n",
            self.strategy()?,
            text::counted(self.size("world")?, "rank"),
            self.size("dp_replicate")?,
            self.size("dp_shard")?,
            self.run.backend.name()
        ))
    }

    fn losses(&self) -> Option<String> {
        let (steps, last) = (self.steps(), self.steps().len());
        let is_shown =
            |nth: usize| nth == 1 || nth == last || nth.is_multiple_of(last.div_ceil(ROWS));
        let rows = (1..).zip(steps).filter(|&(nth, _)| is_shown(nth)).map(|(_, step)| {
            vec![step.number.to_string(), number(step.loss), number(step.gradient_norm)]
        });
        let header = ["step", "loss", "gradient norm"].map(str::to_owned).to_vec();
        (last > 0).then(|| output::columns([header].into_iter().chain(rows)))
    }

    fn summary(&self) -> Option<String> {
        let (trained, settings) = (self.trained.as_ref()?, self.settings);
        let mut rows =
            vec![("model", format!("{}; {} parameters", settings.model(), trained.params))];
        if let Some(step) = trained.steps.last() {
            let made = kinds(step.traffic).into_iter().filter(|(_, volume)| volume.count > 0);
            let made: Vec<_> = made
                .map(|(kind, volume)| {
                    format!("{} {kind} ({})", volume.count, ByteSize(volume.bytes))
                })
                .collect();
            let made = if made.is_empty() { "no collectives".to_owned() } else { made.join(", ") };
            let (steps, seconds) = (trained.steps.len() as u64, self.elapsed.as_secs_f64());
            let tokens =
                steps as f64 * f64::from(settings.global_batch) * f64::from(settings.seq_len);
            let steps = text::counted(steps, "step");
            rows.push(("each step", made));
            rows.push((
                "time",
                format!("{seconds:.1} s for {steps}; {:.0} tokens/s", tokens / seconds),
            ));
        }
        if let Some(dir) = &settings.checkpoint {
            let resumed = trained.resumed.map(|step| format!("; resumed at step {step}"));
            let saved = trained
                .saved
                .map_or("; nothing saved".to_owned(), |step| format!("; saved at step {step}"));
            rows.push(("checkpoint", format!("{dir:?}{}{saved}", resumed.unwrap_or_default())));
        }
        Some(output::columns(rows.into_iter().map(|(label, value)| vec![label.to_owned(), value])))
    }
}

impl Report for Trained<'_, '_> {
    fn text(&self) -> String {
        let parts = [self.heading(), self.losses(), self.summary()];
        Vec::from_iter(parts.into_iter().flatten()).join("\n")
    }

    fn json(&self) -> impl Serialize {
        let each = |field: fn(&Step) -> f64| self.steps().iter().map(field).collect::<Vec<_>>();
        let traffic = self.steps().last().map(|step| {
            let volume = |Volume { count, bytes, .. }| json!({"count": count, "bytes": bytes});
            let kinds = kinds(step.traffic).map(|(kind, made)| (kind.to_owned(), volume(made)));
            Map::<String, Value>::from_iter(kinds)
        });
        let (trained, plan) = (self.trained.as_ref(), self.run.plan.as_ref());
        json!({
            "backend": self.run.backend.name(),
            "cluster": plan.map(|plan| json!({"world": plan.cluster().world(), "nodes": plan.cluster().nodes()})),
            "mesh": plan.map(MeshJson::new),
            "params": trained.map(|trained| trained.params),
            "resumed": trained.and_then(|trained| trained.resumed),
            "saved": trained.and_then(|trained| trained.saved),
            "losses": each(|step| step.loss),
            "gradient_norms": each(|step| step.gradient_norm),
            "traffic": traffic,
            "seconds": trained.map(|_| self.elapsed.as_secs_f64()),
        })
    }
}

impl Report for Merged<'_> {
    fn text(&self) -> String {
        format!("merged the weights of step {} into {:?}\n", self.step, self.file)
    }

    fn json(&self) -> impl Serialize {
        json!({"merged": self.step})
    }
}

/// A run that diverges has losses with dozens of digits.
fn number(value: f64) -> String {
    if value < 1e6 { format!("{value:.4}") } else { format!("{value:.4e}") }
}
