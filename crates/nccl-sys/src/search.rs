//! Where NVIDIA's libraries are looked for.

use std::{
    env, fmt,
    path::{Path, PathBuf},
};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// A library that was not found, or not usable. The message lists every place that was tried.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadError {
    library: &'static str,
    tried: Vec<String>,
    fix: String,
}

impl LoadError {
    /// What to do about it.
    pub fn fix(&self) -> &str {
        &self.fix
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot load {} from any of these places:", self.library)?;
        self.tried.iter().try_for_each(|place| write!(f, "\n  {place}"))
    }
}

impl std::error::Error for LoadError {}

pub(crate) struct Wanted {
    pub title: &'static str,
    /// In order of preference.
    pub file_names: &'static [&'static str],
    /// Below `site-packages`.
    pub pip_folders: &'static [&'static str],
    /// Holds an explicit path.
    pub variable: &'static str,
    pub install: &'static str,
    /// Whether a copy that is already in the process rules out all others, even if it is unusable.
    pub only_one_copy: bool,
}

impl Wanted {
    /// Tries the explicit path alone if there is one. Otherwise it tries a copy already in the
    /// process, the loader's path, and then pip's and conda's folders.
    pub fn load<T>(
        &self,
        explicit: Option<&Path>,
        bind: impl Fn(&Path) -> Result<T, String>,
    ) -> Result<T, LoadError> {
        let mut tried = Vec::new();
        let found = self.candidates(explicit).into_iter().find_map(|(path, place)| {
            let missing = path.is_absolute() && !path.exists();
            let bound = if missing { Err("not there".to_owned()) } else { bind(&path) };
            bound.map_err(|reason| tried.push(format!("{}{place}: {reason}", path.display()))).ok()
        });
        let fix = if explicit.is_some()
            || env::var_os(self.variable).is_some_and(|path| !path.is_empty())
        {
            format!(
                "correct the path given in the code or in {}, or leave it out to search",
                self.variable
            )
        } else {
            format!("{}, or set {} to the library's path", self.install, self.variable)
        };
        found.ok_or(LoadError { library: self.title, tried, fix })
    }

    /// Each path to try, with words for where it came from.
    fn candidates(&self, explicit: Option<&Path>) -> Vec<(PathBuf, &'static str)> {
        let from_variable = env::var_os(self.variable).filter(|path| !path.is_empty());
        if let Some(path) = explicit.map(Path::to_owned).or(from_variable.map(PathBuf::from)) {
            return vec![(path, " (given explicitly)")];
        }
        let names = self.file_names.iter().map(PathBuf::from);
        let loaded = names.clone().filter(|name| open(name, libc::RTLD_NOLOAD).is_ok());
        let loaded: Vec<_> = loaded.map(|name| (name, " (already in this process)")).collect();
        if self.only_one_copy && !loaded.is_empty() {
            return loaded;
        }
        let installed = self.patterns().into_iter().flat_map(|pattern| {
            let paths: Vec<_> = glob::glob(&pattern).into_iter().flatten().flatten().collect();
            if paths.is_empty() { vec![pattern.into()] } else { paths }
        });
        loaded
            .into_iter()
            .chain(names.map(|name| (name, " (on the loader's path)")))
            .chain(installed.map(|path| (path, "")))
            .collect()
    }

    fn patterns(&self) -> Vec<String> {
        let escaped = |path: &Path| glob::Pattern::escape(&path.to_string_lossy());
        // A relative folder would load code from wherever the program happens to run.
        let listed = |name| {
            env::split_paths(&env::var_os(name).unwrap_or_default())
                .filter(|path| path.is_absolute())
                .collect::<Vec<_>>()
        };
        let python = listed("PATH").into_iter().find(|folder| folder.join("python3").exists());
        let mut prefixes = [listed("VIRTUAL_ENV"), listed("CONDA_PREFIX")].concat();
        prefixes.extend(python.and_then(|bin| bin.parent().map(Path::to_owned)));
        prefixes.extend(listed("HOME").iter().map(|home| home.join(".local")));
        prefixes.push("/usr/local".into());

        let mut sites: Vec<String> =
            listed("PYTHONPATH").iter().map(|folder| escaped(folder)).collect();
        sites.extend(
            prefixes.iter().map(|prefix| format!("{}/lib/python3*/*-packages", escaped(prefix))),
        );
        let pip = sites
            .iter()
            .flat_map(|site| self.pip_folders.iter().map(move |folder| format!("{site}/{folder}")));
        let conda =
            listed("CONDA_PREFIX").into_iter().map(|prefix| format!("{}/lib", escaped(&prefix)));
        let mut patterns = Vec::new();
        for folder in pip.chain(conda) {
            for pattern in self.file_names.iter().map(|name| format!("{folder}/{name}")) {
                if !patterns.contains(&pattern) {
                    patterns.push(pattern);
                }
            }
        }
        patterns
    }
}

/// Opens a library for good: NCCL owns threads, so its code must never be unmapped.
pub(crate) fn open(path: &Path, flags: libc::c_int) -> Result<Library, String> {
    // SAFETY: the path names an NVIDIA library or the user's stand-in for one, whose initialisers
    // have no preconditions, and `RTLD_NODELETE` keeps its finalisers from running.
    let library =
        unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE | flags) };
    library.map_err(reason)
}

/// The loader's own words, which libloading keeps as the error's source.
pub(crate) fn reason(error: libloading::Error) -> String {
    std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
}
