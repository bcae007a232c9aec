#!/bin/sh
# Stands in for the program that it is linked as: notes each call but a version query, and fails at $FAIL_AT.
case $* in *--version) exit 0 ;; esac
echo "${PWD##*/}: ${0##*/} $*" >>"$HOME/calls"
[ "$1" != "${FAIL_AT-}" ]
