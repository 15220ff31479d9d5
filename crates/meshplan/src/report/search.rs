//! The report of `meshplan search`.

use cost::Ranking;
use schemars::JsonSchema;
use serde::Serialize;

use super::{Report, ReportError, estimate::EstimateFields, with_usual_devices};
use crate::Job;

/// The findings of a plan that are about its cluster. The others are about its layout, which the
/// search has already weighed.
const CLUSTER_FINDINGS: [&str; 4] =
    ["assumed-devices", "assumed-placement", "uneven-nodes", "uneven-domains"];

/// The layouts that fit, fastest first.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct SearchSummary {
    #[serde(skip)]
    job: Job,
    #[serde(skip)]
    ranking: Ranking,
    /// The layouts that were estimated.
    considered: usize,
    /// How many of them fit.
    fitting: usize,
    /// Why the first wins, in words.
    reason: String,
    /// The best, as many as --top asks for; none if nothing fits.
    candidates: Vec<EstimateFields>,
}

impl SearchSummary {
    /// The best layouts.
    pub fn ranking(&self) -> &Ranking {
        &self.ranking
    }

    /// The job with the winner's layout, if any fits.
    pub fn best_job(&self) -> Option<Job> {
        self.ranking.candidates.first().map(|winner| self.job.with_candidate(winner))
    }
}

/// The `top` fastest layouts that keep what `job` states, with the findings of the winner. If
/// nothing fits, that is a finding.
///
/// # Errors
/// As [`Job::search`].
pub fn search(job: &Job, top: usize) -> Result<Report<SearchSummary>, ReportError> {
    let job = with_usual_devices(job);
    let ranking = job.search(top)?;
    let mut findings = ranking.findings.clone();
    if let Some(winner) = ranking.candidates.first() {
        let of_plan = winner.plan.findings().into_iter();
        findings.extend(of_plan.filter(|finding| CLUSTER_FINDINGS.contains(&finding.code())));
    }
    let candidates = ranking.candidates.iter();
    let summary = SearchSummary {
        considered: ranking.considered,
        fitting: ranking.fitting,
        reason: ranking.reason.clone(),
        candidates: candidates.map(|it| EstimateFields::new(&it.plan, &it.estimate)).collect(),
        ranking,
        job,
    };
    Ok(Report::new(summary, findings))
}
