//! The library names settings by their job-file keys. This gives the flags that the user would type.

use std::collections::HashMap;

use meshplan::Setting;

/// The keys whose flag is not simply the key with dashes.
const RENAMED: [(&str, &str); 5] = [
    ("axes", "mesh"),
    ("min_busbw_gb_s", "min-busbw"),
    ("join_deadline", "timeout"),
    ("open_deadline", "timeout"),
    ("collective_deadline", "timeout"),
];

/// The flag of each key, for one call of one subcommand.
pub struct FlagNames(HashMap<String, String>);

impl FlagNames {
    /// A key in `left_to_file` stays a key, since the user must look for it in the file.
    pub fn new(subcommand: &clap::Command, left_to_file: &[&str]) -> Self {
        let mut flags = HashMap::new();
        for long in subcommand.get_arguments().filter_map(clap::Arg::get_long) {
            let renamed = RENAMED.iter().filter(|(_, flag)| *flag == long);
            let keys = renamed.map(|(key, _)| (*key).to_owned()).chain([long.replace('-', "_")]);
            flags.extend(keys.map(|key| (key, format!("--{long}"))));
        }
        flags.retain(|key, _| !left_to_file.contains(&key.as_str()));
        Self(flags)
    }

    /// `setting` as a flag, if it has one.
    pub fn spell(&self, setting: &Setting) -> Option<String> {
        self.0.get(setting.key()).map(|flag| setting.as_flag(flag))
    }
}
