export { Muster, type MusterProps } from "./muster";
export type { FunctionCode, Source } from "./source";
export { MusterStack, type MusterStackProps } from "./stack";
