//! The store on DynamoDB.

use std::ops::RangeInclusive;
use std::time::Duration;

use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_config::retry::RetryConfig;
use aws_sdk_dynamodb::Client;
use aws_sdk_dynamodb::config::StalledStreamProtectionConfig;
use aws_sdk_dynamodb::operation::put_item::PutItemError;
use aws_sdk_dynamodb::operation::update_item::UpdateItemError;
use aws_sdk_dynamodb::operation::update_item::builders::UpdateItemFluentBuilder;
use aws_sdk_dynamodb::types::{ReturnValue, ReturnValuesOnConditionCheckFailure};
use muster_core::facts::{Item, Place, Record, key as record_key};
use muster_core::job::{Job, JobState};
use muster_core::time::{Time, seconds};

use super::item::{Attributes, decode, encode, key, number, read_number, text};
use super::{call_error, timeouts};
use crate::error::{CallError, Failure, Result};
use crate::store::{Advance, Lease, Put, Store};

const LEASE_KEY: &str = "lease";

pub struct Dynamo {
    client: Client,
    table: String,
}

/// The item after or before an update, or the item that failed its condition.
type Updated = Result<Attributes, Attributes>;

impl Dynamo {
    pub fn new(sdk: &SdkConfig, table: &str) -> Self {
        // Within the 5 seconds that Gitea waits for an answer, and that views allow a write to lag.
        let config = aws_sdk_dynamodb::config::Builder::from(sdk)
            .timeout_config(timeouts(seconds(2), seconds(4)))
            // Those timeouts come sooner.
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            .retry_config(
                RetryConfig::standard().with_max_attempts(4).with_initial_backoff(Duration::from_millis(50)),
            );
        Self { client: Client::from_conf(config.build()), table: table.into() }
    }

    fn unreadable(&self, why: impl ToString) -> CallError {
        CallError::new(Failure::Refused, "decode", &self.table, &why.to_string())
    }

    fn decode(&self, attributes: Attributes) -> Result<Item> {
        decode(attributes).map_err(|why| self.unreadable(why))
    }

    fn update(&self, forge: &str, sort_key: &str) -> UpdateItemFluentBuilder {
        let request = self.client.update_item().table_name(&self.table).set_key(Some(key(forge, sort_key)));
        request.return_values_on_condition_check_failure(ReturnValuesOnConditionCheckFailure::AllOld)
    }

    async fn send(&self, request: UpdateItemFluentBuilder) -> Result<Updated> {
        match request.send().await {
            Ok(output) => Ok(Ok(output.attributes.unwrap_or_default())),
            Err(error) => match error.as_service_error() {
                Some(UpdateItemError::ConditionalCheckFailedException(failed)) => {
                    Ok(Err(failed.item.clone().unwrap_or_default()))
                }
                _ => Err(call_error("dynamodb:UpdateItem", &self.table, &error)),
            },
        }
    }

    fn job_in(&self, attributes: Attributes) -> Result<muster_core::facts::Stored<Job>> {
        let item = self.decode(attributes)?;
        let stamp = item.with(());
        Ok(stamp.with(
            item.value
                .try_into()
                .map_err(|()| self.unreadable("a job's key holds another kind of record"))?,
        ))
    }
}

#[async_trait]
impl Store for Dynamo {
    async fn advance_job(&self, forge: &str, news: &Job, now: Time) -> Result<Advance> {
        let mut request = self.update(forge, &record_key::job(news.id)).return_values(ReturnValue::AllOld);
        let mut assignments = Vec::new();
        for (name, value) in
            encode(&Record::Job(news.clone()), now).map_err(|error| self.unreadable(error))?
        {
            assignments.push(match name.as_str() {
                "first_seen" | "found_by" => format!("#{name} = if_not_exists(#{name}, :{name})"),
                _ => format!("#{name} = :{name}"),
            });
            request = request
                .expression_attribute_names(format!("#{name}"), &name)
                .expression_attribute_values(format!(":{name}"), value);
        }
        // `Job::accepts`, as a condition.
        let mut condition = "attribute_not_exists(#state)".to_owned();
        for earlier in [JobState::Waiting, JobState::Queued, JobState::Running]
            .into_iter()
            .filter(|state| *state < news.state)
            .map(JobState::as_str)
        {
            let first_time =
                if news.state == JobState::Queued { " AND attribute_not_exists(#queued_at)" } else { "" };
            condition += &format!(" OR #state = :{earlier}{first_time}");
            request = request.expression_attribute_values(format!(":{earlier}"), text(earlier));
        }
        let request = request
            .update_expression(format!("SET {} REMOVE doubt ADD version :one", assignments.join(", ")))
            .condition_expression(condition)
            .expression_attribute_values(":one", number(1));
        Ok(match self.send(request).await? {
            Ok(old) if old.is_empty() => Advance::Applied { was: None },
            Ok(old) => Advance::Applied { was: Some(self.job_in(old)?.state) },
            Err(current) => Advance::Refused(Box::new(self.job_in(current)?)),
        })
    }

    async fn put(&self, forge: &str, item: Item) -> Result<Put<Item>> {
        // The SDK may repeat a write that got through, and that must not look like losing to another writer.
        let writer = fastrand::u64(..1 << 63);
        let mut attributes = encode(&item.value, item.written_at).map_err(|error| self.unreadable(error))?;
        attributes.extend(key(forge, &item.key()));
        attributes.extend([("version".into(), number(item.version)), ("writer".into(), number(writer))]);
        let request = self.client.put_item().table_name(&self.table).set_item(Some(attributes));
        let request = match item.version {
            1 => request.condition_expression("attribute_not_exists(version)"),
            version => request
                .condition_expression("version = :replaced")
                .expression_attribute_values(":replaced", number(version - 1)),
        };
        let Err(error) = request
            .return_values_on_condition_check_failure(ReturnValuesOnConditionCheckFailure::AllOld)
            .send()
            .await
        else {
            return Ok(Put::Written(item));
        };
        let Some(PutItemError::ConditionalCheckFailedException(failed)) = error.as_service_error() else {
            return Err(call_error("dynamodb:PutItem", &self.table, &error));
        };
        match failed.item.clone() {
            Some(current) if read_number(&current, "writer") == Some(writer) => Ok(Put::Written(item)),
            current => Ok(Put::Conflict(current.map(|current| self.decode(current)).transpose()?)),
        }
    }

    async fn get(&self, forge: &str, sort_key: &str) -> Result<Option<Item>> {
        let request = self
            .client
            .get_item()
            .table_name(&self.table)
            .set_key(Some(key(forge, sort_key)))
            .consistent_read(true);
        let output =
            request.send().await.map_err(|error| call_error("dynamodb:GetItem", &self.table, &error))?;
        output.item.map(|attributes| self.decode(attributes)).transpose()
    }

    async fn range(&self, forge: &str, places: RangeInclusive<Place>) -> Result<Vec<Item>> {
        let request = self
            .client
            .query()
            .table_name(&self.table)
            .index_name("shelf")
            .consistent_read(true)
            .key_condition_expression("pk = :forge AND shelf BETWEEN :first AND :last")
            .expression_attribute_values(":forge", text(forge))
            .expression_attribute_values(":first", text(places.start().to_string()))
            .expression_attribute_values(":last", text(places.end().to_string()));
        let (mut pages, mut items) = (request.into_paginator().send(), Vec::new());
        while let Some(page) =
            pages.try_next().await.map_err(|error| call_error("dynamodb:Query", &self.table, &error))?
        {
            for attributes in page.items.unwrap_or_default() {
                items.push(self.decode(attributes)?);
            }
        }
        Ok(items)
    }

    async fn acquire(&self, forge: &str, holder: u64, now: Time, until: Time) -> Result<Option<Lease>> {
        let ask = |assignments: &str| {
            self.update(forge, LEASE_KEY)
                .update_expression(format!("SET {assignments} ADD marks :one"))
                .expression_attribute_values(":holder", number(holder))
                .expression_attribute_values(":until", number(until.0))
                .expression_attribute_values(":one", number(1))
                .return_values(ReturnValue::AllNew)
        };
        let either = |updated: Updated| updated.unwrap_or_else(|current| current);
        let mut lease = either(
            self.send(ask(
                "holder = if_not_exists(holder, :holder), held_until = if_not_exists(held_until, :until)",
            ))
            .await?,
        );
        if read_number(&lease, "held_until").is_some_and(|held_until: i64| held_until <= now.0) {
            let take_over = ask("holder = :holder, held_until = :until")
                .condition_expression("attribute_not_exists(holder) OR held_until <= :now");
            lease = either(self.send(take_over.expression_attribute_values(":now", number(now.0))).await?);
        }
        Ok(read_number(&lease, "marks")
            .filter(|_| read_number(&lease, "holder") == Some(holder))
            .map(|marks| Lease { holder, marks }))
    }

    async fn release(&self, forge: &str, lease: Lease) -> Result<bool> {
        let request = self
            .update(forge, LEASE_KEY)
            .update_expression("REMOVE holder, held_until")
            .condition_expression("holder = :holder")
            .expression_attribute_values(":holder", number(lease.holder))
            .return_values(ReturnValue::AllNew);
        let after = self.send(request).await?.unwrap_or_else(|current| current);
        Ok(read_number(&after, "marks") != Some(lease.marks))
    }
}
