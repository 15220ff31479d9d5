//! The NCCL version and the variables that a job runs under.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

use util::text;

use crate::{NcclVersion, PathType, Source, TopoError, source::Seen};

pub(crate) const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

/// What a variable's value must be.
#[derive(Clone, Copy)]
enum Form {
    /// A whole number up to this one.
    Number(u32),
    Level,
    Devices,
    Text,
}

/// The variables that change an answer.
const MODELLED: [(&str, Form); 17] = [
    (VISIBLE_DEVICES, Form::Devices),
    ("NCCL_ALGO", Form::Text),
    ("NCCL_CROSS_NIC", Form::Number(2)),
    ("NCCL_IB_DISABLE", Form::Number(1)),
    ("NCCL_IB_HCA", Form::Text),
    ("NCCL_MAX_NCHANNELS", Form::Number(u32::MAX)),
    ("NCCL_NET", Form::Text),
    ("NCCL_NET_DISABLE_INTRA", Form::Number(1)),
    ("NCCL_NET_GDR_LEVEL", Form::Level),
    ("NCCL_NET_GDR_READ", Form::Number(1)),
    ("NCCL_NVB_DISABLE", Form::Number(1)),
    ("NCCL_NVLS_ENABLE", Form::Number(2)),
    ("NCCL_P2P_DISABLE", Form::Number(1)),
    ("NCCL_P2P_LEVEL", Form::Level),
    ("NCCL_PROTO", Form::Text),
    ("NCCL_PXN_DISABLE", Form::Number(1)),
    ("NCCL_SOCKET_IFNAME", Form::Text),
];

/// Variables that are worth naming when they are set, though the model does not use them.
pub(crate) const NOTED: [&str; 3] = ["NCCL_MIN_NCHANNELS", "NCCL_TOPO_FILE", "NCCL_GRAPH_FILE"];

/// The NCCL version and the variables that a job runs under. The default is
/// [`NcclVersion::NEWEST`] with nothing set.
///
/// ```
/// # use meshplan_topo::*;
/// let settings = Settings::default().nccl("2.26.2".parse()?).set("NCCL_P2P_LEVEL", "NVL")?;
/// assert!(settings.set("NCCL_P2P_LEVEL", "far").is_err());
/// # Ok::<(), TopoError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Settings {
    pub(crate) nccl: Option<NcclVersion>,
    pub(crate) driver_p2p: Option<bool>,
    pub(crate) vars: BTreeMap<String, Seen<String>>,
}

impl Settings {
    /// NCCL's variables and `CUDA_VISIBLE_DEVICES` from an environment. Like NCCL, it passes over
    /// a value that it cannot understand.
    ///
    /// ```
    /// # use meshplan_topo::*;
    /// assert_eq!(Settings::from_vars([("NCCL_P2P_LEVEL", "far")]), Settings::default());
    /// ```
    pub fn from_vars<K: AsRef<str>, V: AsRef<str>>(vars: impl IntoIterator<Item = (K, V)>) -> Self {
        let (mut settings, at) = (Self::default(), Source::new("the environment"));
        for (name, value) in vars {
            settings.note(name.as_ref(), value.as_ref(), &at);
        }
        settings
    }

    /// [`from_vars`](Self::from_vars) on this process's environment.
    pub fn from_env() -> Self {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        Self::from_vars(env::vars_os().map(|(name, value)| (text(name), text(value))))
    }

    /// What NCCL would see in this process: [the environment](Self::from_env), then
    /// `$NCCL_CONF_FILE` or `~/.nccl.conf`, then `/etc/nccl.conf`. The first value counts.
    pub fn of_this_process() -> Self {
        let named = env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty());
        let own = named.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".nccl.conf")));
        let mut settings = Self::from_env();
        for path in own.into_iter().chain(["/etc/nccl.conf".into()]) {
            settings.note_conf_file(&path);
        }
        settings
    }

    /// The value of a variable, unless it is unset or empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.seen(name).map(|seen| seen.value.as_str())
    }

    /// The version of NCCL.
    pub fn nccl(self, version: NcclVersion) -> Self {
        Self { nccl: Some(version), ..self }
    }

    /// Whether the driver allows P2P. Without this it does, except between GeForce cards.
    pub fn driver_p2p(self, allowed: bool) -> Self {
        Self { driver_p2p: Some(allowed), ..self }
    }

    /// Sets a variable. An empty value unsets it, even if a log shows it set.
    ///
    /// # Errors
    /// [`TopoError::BadSetting`] for a name that is neither NCCL's nor CUDA's, or a value that NCCL
    /// would not understand.
    pub fn set(mut self, name: &str, value: &str) -> Result<Self, TopoError> {
        let value = value.trim().trim_matches(['"', '\'']);
        if !name.starts_with("NCCL_") && !name.starts_with("CUDA_") {
            let hint = text::suggest(name, modelled());
            let expected = format!("one that starts with NCCL_ or CUDA_; {hint}");
            return Err(TopoError::setting("the variable's name", name, expected));
        }
        if let Some(expected) = expectation_missed(name, value) {
            return Err(TopoError::setting(name, value, expected));
        }
        self.vars.insert(name.into(), Seen { value: value.into(), at: Source::new("as given") });
        Ok(self)
    }

    /// Takes a variable that was found set, unless it already has a value.
    pub(crate) fn note(&mut self, name: &str, value: &str, at: &Source) {
        let ours = name.starts_with("NCCL_") || name == VISIBLE_DEVICES;
        if ours && !self.vars.contains_key(name) && expectation_missed(name, value).is_none() {
            self.vars.insert(name.into(), Seen { value: value.into(), at: at.clone() });
        }
    }

    /// Takes the variables of an `nccl.conf`, if there is one at `path`.
    pub(crate) fn note_conf_file(&mut self, path: &Path) {
        if !path.is_file() {
            return;
        }
        let file = Source::new(&path.display().to_string());
        let bytes = fs::read(path).unwrap_or_default();
        for (line, text) in (1..).zip(String::from_utf8_lossy(&bytes).lines()) {
            if let Some((name, value)) = text.split_once('=') {
                self.note(name.trim(), value.trim(), &file.on_line(line));
            }
        }
    }

    /// These settings, with `found` filling what they leave open.
    pub(crate) fn over(&self, found: &Self) -> Self {
        let mut vars = found.vars.clone();
        vars.extend(self.vars.clone());
        Self {
            nccl: self.nccl.or(found.nccl),
            driver_p2p: self.driver_p2p.or(found.driver_p2p),
            vars,
        }
    }

    pub(crate) fn without(&self, name: &str) -> Self {
        let mut settings = self.clone();
        settings.vars.remove(name);
        settings
    }

    pub(crate) fn version(&self) -> NcclVersion {
        self.nccl.unwrap_or(NcclVersion::NEWEST)
    }

    pub(crate) fn seen(&self, name: &str) -> Option<&Seen<String>> {
        self.vars.get(name).filter(|seen| !seen.value.is_empty())
    }

    pub(crate) fn number(&self, name: &str) -> Option<u32> {
        self.get(name)?.parse().ok()
    }

    pub(crate) fn is_on(&self, name: &str) -> bool {
        self.number(name) == Some(1)
    }

    pub(crate) fn level(&self, name: &str) -> Option<PathType> {
        level(self.get(name)?)
    }

    pub(crate) fn visible_devices(&self) -> Option<Vec<u32>> {
        devices(self.get(VISIBLE_DEVICES)?)
    }

    /// The variable that makes NCCL use sockets whatever the NICs can do.
    pub(crate) fn forces_sockets(&self) -> Option<&'static str> {
        match self.get("NCCL_NET") {
            Some(net) => net.eq_ignore_ascii_case("socket").then_some("NCCL_NET"),
            None => self.is_on("NCCL_IB_DISABLE").then_some("NCCL_IB_DISABLE"),
        }
    }

    /// Whether a list such as `NCCL_ALGO` leaves `choice` open to `collective`. Entries are
    /// `[collective:][^]a,b`, joined by `;`, and the last that applies wins.
    pub(crate) fn allows(&self, name: &str, collective: &str, choice: &str) -> bool {
        let applies = |entry| match str::split_once(entry, ':') {
            Some((only, list)) => only.trim().eq_ignore_ascii_case(collective).then_some(list),
            None => Some(entry),
        };
        let entries = self.get(name).unwrap_or_default().rsplit(';');
        let Some(list) = entries.filter(|entry| !entry.is_empty()).find_map(applies) else {
            return true;
        };
        let (excludes, list) = negated(list.trim());
        list.split(',').any(|item| item.trim().eq_ignore_ascii_case(choice)) != excludes
    }

    /// Whether a list such as `NCCL_IB_HCA` takes a device. Entries are prefixes with an optional
    /// `:port`; a leading `^` excludes them and `=` makes them exact.
    pub(crate) fn picks(&self, name: &str, device: &str, port: u32) -> bool {
        let Some((excludes, list)) = self.get(name).map(negated) else { return true };
        let (exact, list) = list.strip_prefix('=').map_or((false, list), |list| (true, list));
        let matches = |entry: &str| {
            let (start, only) = entry.split_once(':').unwrap_or((entry, ""));
            // NCCL names two merged devices `a+b`.
            let named =
                device.split('+').any(|part| part == start || !exact && part.starts_with(start));
            named && !start.is_empty() && only.parse().ok().is_none_or(|only: u32| only == port)
        };
        list.split(',').map(str::trim).any(matches) != excludes
    }
}

/// The names of the variables that change an answer.
pub(crate) fn modelled() -> impl Iterator<Item = &'static str> {
    MODELLED.into_iter().map(|(name, _)| name)
}

fn negated(list: &str) -> (bool, &str) {
    list.strip_prefix('^').map_or((false, list), |list| (true, list))
}

fn expectation_missed(name: &str, value: &str) -> Option<String> {
    let (_, form) = MODELLED.into_iter().find(|&(known, _)| known == name && !value.is_empty())?;
    match form {
        Form::Number(most) if !value.parse().is_ok_and(|number: u32| number <= most) => {
            Some(format!("a whole number from 0 to {most}"))
        }
        Form::Level if level(value).is_none() => {
            Some("LOC, NVL, NVB, C2C, PIX, PXB, P2C, PXN, PHB, SYS or a number from 0 to 5".into())
        }
        Form::Devices if devices(value).is_none() => {
            Some("device numbers, each once, such as 0,1,2,3; a file holds no UUIDs".into())
        }
        _ => None,
    }
}

fn level(value: &str) -> Option<PathType> {
    use PathType::{Loc, Phb, Pix, Pxb, Sys};
    match value.parse::<usize>() {
        // Numbers are the levels of the first releases.
        Ok(number) => Some([Loc, Pix, Pxb, Phb, Sys][number.min(4)]),
        Err(_) => PathType::named(value).filter(|&level| level <= Sys),
    }
}

fn devices(value: &str) -> Option<Vec<u32>> {
    let entries = value.trim_end_matches(',').split(',');
    let devices: Vec<u32> =
        entries.map(|entry| entry.trim().parse().ok()).collect::<Option<_>>()?;
    let distinct: std::collections::BTreeSet<_> = devices.iter().collect();
    (distinct.len() == devices.len()).then_some(devices)
}
