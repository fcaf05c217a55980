/** The code of `thread/` and of amqplib, as one script. `build.js` writes it. */
export const THREAD_CODE: string;
