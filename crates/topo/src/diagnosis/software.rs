//! Faults of versions and settings, and what NCCL itself complained of.

use mesh::{
    Finding,
    Severity::{Error, Note, Warning},
};
use util::text::{figure, some_of};

use super::{Case, Findings, finding, remedies::Change};
use crate::{
    Gpu, Source, nvls,
    run::{Sign, Variant},
    settings::{VISIBLE_DEVICES, modelled},
    source::excerpt,
};

/// A smaller gain from unsetting a variable is within the error of the model.
const HARMFUL: f64 = 1.2;

pub(super) fn findings(case: &Case) -> Findings {
    vec![
        nvls_order(case),
        harmful_setting(case),
        few_channels(case),
        mixed_software(case),
        nccl_warning(case),
        overrides(case),
    ]
}

fn nvls_order(case: &Case) -> Option<Finding> {
    let (run, settings) = (case.run(), case.settings());
    if run.sign(Sign::NvlsUnavailable).is_some() && run.sign(Sign::NvlsAvailable).is_none() {
        return None;
    }
    let hardware = case.diagnosis.hardware.as_ref();
    let mut orders: Vec<(Vec<u32>, Option<&Source>)> = Vec::new();
    let own = case.node().map(|node| node.gpus.iter().map(Gpu::dev).collect());
    let stated = settings.seen(VISIBLE_DEVICES).map(|seen| &seen.at);
    orders.extend(settings.visible_devices().or(own).map(|order| (order, stated)));
    // Other hosts may order their GPUs otherwise.
    if stated.is_none_or(|at| at.line().is_some()) {
        for (host, order) in run.device_orders() {
            if orders.len() < 16 && orders.iter().all(|(known, _)| *known != order) {
                orders.push((order, host.ranks.values().next().map(|device| &device.at)));
            }
        }
    }
    let check = |(order, at): &(Vec<u32>, Option<&Source>)| {
        let at =
            at.filter(|at| at.line().is_some()).into_iter().chain(run.sign(Sign::NvlsAllGather));
        nvls::all_gather_order(settings, order, hardware)
            .or_else(|| nvls::reduce_scatter_order(settings, order, hardware))
            .map(|(found, shown)| {
                finding(
                    found.severity(),
                    found.code(),
                    found.message(),
                    shown.iter().chain(at),
                    found.fix(),
                )
            })
    };
    let worst = orders.iter().filter_map(check).rev().max_by_key(Finding::severity);
    let logged = run.misplaced_head.as_ref().filter(|_| nvls::may_gather_by_nvls(settings));
    match (worst, logged) {
        (Some(worst), _) if worst.severity() == Error => Some(worst),
        (_, Some(logged)) => {
            let (rank, head) = logged.value;
            let message = format!(
                "NVLS took rank {rank} for number {head} of its node, so an all-gather by NVLS returns the \
                 ranks' blocks in the wrong order, with no error"
            );
            Some(finding(
                Error,
                nvls::CODE,
                message,
                [&logged.at].into_iter().chain(run.sign(Sign::NvlsAllGather)),
                nvls::fix(settings),
            ))
        }
        (worst, None) => worst,
    }
}

fn harmful_setting(case: &Case) -> Option<Finding> {
    let unsets =
        |remedy: &&super::Remedy| remedy.parts.iter().all(|part| matches!(part, Change::Unset(_)));
    let now = case.diagnosis.rings()?.gb_s;
    let remedy =
        case.diagnosis.remedies.iter().find(unsets).filter(|remedy| remedy.gb_s > HARMFUL * now)?;
    let setting =
        |part: &Change| if let Change::Unset(name) = part { case.setting(name) } else { None };
    let settings: Vec<_> = remedy.parts.iter().filter_map(setting).collect();
    let message = format!(
        "under {} the rings carry {} GB/s where they could carry {}",
        some_of(settings.iter().map(|(setting, _)| setting.clone()), 4),
        figure(now),
        figure(remedy.gb_s)
    );
    Some(finding(
        Warning,
        "harmful-setting",
        message,
        settings.iter().map(|(_, at)| *at),
        remedy.change.clone(),
    ))
}

fn few_channels(case: &Case) -> Option<Finding> {
    let (rings, most) =
        (case.diagnosis.rings()?, case.settings().number("NCCL_MAX_NCHANNELS")?.max(1));
    let (setting, at) = case.setting("NCCL_MAX_NCHANNELS").filter(|_| most < rings.channels)?;
    let message = format!(
        "{setting} keeps {most} of the {} channels, so expect about {} GB/s of the {}",
        rings.channels,
        figure(rings.gb_s * f64::from(most) / f64::from(rings.channels)),
        figure(rings.gb_s)
    );
    Some(finding(
        Warning,
        "few-channels",
        message,
        [at],
        "unset it, unless the GPUs' cores are needed for overlap",
    ))
}

fn mixed_software(case: &Case) -> Option<Finding> {
    // Names of devices and files may rightly differ between hosts, and so may one host's channels.
    let must_agree = |name: &str| {
        let own = ["NCCL_IB_HCA", "NCCL_SOCKET_IFNAME", "NCCL_MAX_NCHANNELS", "NCCL_MIN_NCHANNELS"];
        !name.starts_with("NCCL_") || modelled().any(|known| known == name) && !own.contains(&name)
    };
    let mixed: Vec<_> = case
        .run()
        .variants
        .iter()
        .filter(|(name, values)| values.len() > 1 && must_agree(name))
        .collect();
    let value = |Variant { value, host, .. }: &Variant| match host {
        Some(host) => format!("{} on {host}", excerpt(value)),
        None => excerpt(value),
    };
    let difference = |(name, values): &(&String, &Vec<Variant>)| {
        format!("{name} is {}", values.iter().map(value).collect::<Vec<_>>().join(" but "))
    };
    (!mixed.is_empty()).then(|| {
        let message = format!("the ranks do not run alike: {}", mixed.iter().map(difference).collect::<Vec<_>>().join("; "));
        let evidence = mixed.iter().flat_map(|(_, values)| values.iter().map(|variant| &variant.at));
        finding(Warning, "mixed-software", message, evidence, "use one image, driver and environment on every host; if the files are of several runs, give one run's")
    })
}

fn nccl_warning(case: &Case) -> Option<Finding> {
    let warnings = &case.run().warnings;
    (!warnings.is_empty()).then(|| {
        let said = some_of(warnings.iter().map(|warning| format!("\"{}\"", warning.value)), 4);
        let fix = "start from the first warning in time, on any rank; later ones often only follow from it";
        finding(Warning, "nccl-warning", format!("NCCL warned: {said}"), warnings.iter().map(|warning| &warning.at), fix)
    })
}

/// The variables that the user did not give, and may not know of.
fn overrides(case: &Case) -> Option<Finding> {
    let names = modelled().filter(|&name| name != VISIBLE_DEVICES).chain(crate::settings::NOTED);
    let is_found = |name: &&str| case.run().settings.seen(name) == case.settings().seen(name);
    let found: Vec<_> = names.filter(is_found).filter_map(|name| case.setting(name)).collect();
    (!found.is_empty()).then(|| {
        let message = format!(
            "the run overrides NCCL's defaults with {}",
            some_of(found.iter().map(|(setting, _)| setting.clone()), 12)
        );
        finding(
            Note,
            "overrides",
            message,
            found.iter().map(|(_, at)| *at),
            "unless the machine's vendor asks for them, unset them and compare",
        )
    })
}
