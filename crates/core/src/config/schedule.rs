//! A weekly window in a time zone.

use jiff::civil::{Time as TimeOfDay, Weekday};
use jiff::tz::TimeZone;
use serde::Deserialize;

use super::values;
use crate::time::Time;

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Written")]
pub struct Schedule {
    /// Whether the window opens on each day of the week, starting with Monday.
    days: [bool; 7],
    from: TimeOfDay,
    to: TimeOfDay,
    zone: TimeZone,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    #[serde(deserialize_with = "values::list")]
    days: Vec<String>,
    from: String,
    to: String,
    time_zone: String,
}

impl Schedule {
    /// A window that runs past midnight belongs to the day on which it opens.
    pub fn includes(&self, now: Time) -> bool {
        let local = self.zone.to_datetime(now.timestamp());
        let on = |day: Weekday| self.days[day.to_monday_zero_offset().unsigned_abs() as usize];
        let today = local.weekday();
        let time = local.time();
        if self.from < self.to {
            on(today) && (self.from..self.to).contains(&time)
        } else {
            (on(today) && time >= self.from) || (on(today.previous()) && time < self.to)
        }
    }
}

impl TryFrom<Written> for Schedule {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        if written.days.is_empty() {
            return Err("name at least one day, as in days = [\"mon-fri\"]".into());
        }
        let mut days = [false; 7];
        for range in &written.days {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let first = weekday(first)?;
            let last = weekday(last)?;
            for step in 0..=(last + 7 - first) % 7 {
                days[(first + step) % 7] = true;
            }
        }
        Ok(Self {
            days,
            from: time_of_day(&written.from)?,
            to: time_of_day(&written.to)?,
            zone: time_zone(&written.time_zone)?,
        })
    }
}

fn weekday(name: &str) -> Result<usize, String> {
    let name = name.trim().to_lowercase();
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
        .iter()
        .position(|day| name.len() >= 3 && day.starts_with(&name))
        .ok_or_else(|| format!("{name:?} is not a day; write days like [\"mon-fri\", \"sun\"]"))
}

fn time_of_day(text: &str) -> Result<TimeOfDay, String> {
    match text.trim() {
        "24:00" => Ok(TimeOfDay::midnight()),
        text => format!("{text:0>5}")
            .parse()
            .map_err(|_| format!("{text:?} is not a time; write it like \"18:30\"")),
    }
}

pub(crate) fn time_zone(name: &str) -> Result<TimeZone, String> {
    TimeZone::get(name.trim())
        .map_err(|_| format!("{name:?} is not a time zone; write it like \"Europe/Berlin\" or \"UTC\""))
}
