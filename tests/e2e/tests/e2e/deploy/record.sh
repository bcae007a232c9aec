#!/bin/sh
# Stands in for the program that it is linked as. It records each call except a version query, and fails if
# the first argument is $FAIL_AT.
case $* in *--version) exit 0 ;; esac
echo "${PWD##*/}: ${0##*/} $*" >>"$HOME/calls"
[ "$1" != "${FAIL_AT-}" ]
